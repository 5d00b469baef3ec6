//! An upper bound on each thread's stack.
//!
//! An indirect call may reach any function whose address is taken. That makes cycles which no run
//! follows, so a path counts each function of a cycle once. Direct recursion is refused.

use std::collections::BTreeSet;

use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;

use super::{Findings, Rule, Thread};
use crate::disassembly::{Function, Library, Transfer, number};

/// Room for whatever the DSP's image runs on our stacks: the caller's frames and our imports.
const SYSTEM_BYTES: u32 = 8 << 10;
/// Reports a bad string slice, and slices the string at a character boundary to do so.
const RECURSES_ONCE: &str = "core::str::slice_error_fail";
const STACK_POINTER: u8 = 29;

/// Calls between functions, by index.
type Calls = DiGraphMap<usize, ()>;

/// The bound for each of `threads`.
pub fn check(
    library: &Library,
    threads: &[Thread],
    findings: &mut Findings,
) -> anyhow::Result<Vec<u32>> {
    let functions = &library.functions;
    let mut frames = Vec::from_iter(functions.iter().map(|found| frame(found, findings)));
    let mut calls = direct_calls(library);
    for cycle in tarjan_scc(&calls) {
        if cycle.len() > 1 || calls.contains_edge(cycle[0], cycle[0]) {
            let names = || cycle.iter().map(|&member| &functions[member].name);
            if names().all(|name| name.starts_with(RECURSES_ONCE)) {
                cycle.iter().for_each(|&member| frames[member] *= 2);
            } else {
                let name = &functions[cycle[0]].name;
                findings.add(Rule::Stack, format!("{name} is recursive"));
            }
        }
    }

    let entry_of = |name| functions.iter().position(|f| f.name.ends_with(name));
    let entries: Vec<_> = threads.iter().map(|one| entry_of(one.entry)).collect();
    let mut targets = addresses_taken(library)?;
    targets.retain(|&target| !entries.contains(&Some(target)));
    for (caller, function) in functions.iter().enumerate() {
        if calls_indirectly(function) {
            calls.extend(targets.iter().map(|&target| (caller, target)));
        }
    }

    // Callees come before their callers.
    let mut depths = vec![0; functions.len()];
    for cycle in tarjan_scc(&calls) {
        let callees = cycle.iter().flat_map(|&caller| calls.neighbors(caller));
        let below = callees.map(|callee| depths[callee]).max().unwrap_or(0);
        let own: u32 = cycle.iter().map(|&member| frames[member]).sum();
        cycle
            .iter()
            .for_each(|&member| depths[member] = own + below);
    }

    let bounds = threads.iter().zip(entries).map(|(thread, entry)| {
        let (name, limit) = (thread.entry, thread.stack_bytes);
        let Some(bound) = entry.map(|entry| depths[entry] + SYSTEM_BYTES) else {
            findings.add(Rule::Stack, format!("there is no function {name}"));
            return 0;
        };
        if bound > limit {
            let message = format!("{name} may use {bound} of {limit} bytes");
            findings.add(Rule::Stack, message);
        }
        bound
    });
    Ok(bounds.collect())
}

/// The sum of everything that lowers the stack pointer in `function`.
fn frame(function: &Function, findings: &mut Findings) -> u32 {
    let mut bytes = 0;
    for (packet, instruction) in function.instructions() {
        let action = instruction.action();
        let immediate = || {
            let (_, rest) = action.rsplit_once('#')?;
            number(rest.split(')').next()?)
        };
        if action.starts_with("allocframe") {
            bytes += immediate().unwrap_or(0) + 8;
        } else if instruction.scalar_writes().contains(&STACK_POINTER) {
            let is_fixed = ["r29 = add(r29,#", "r29 = and(r29,#"]
                .iter()
                .any(|form| action.starts_with(form));
            match immediate() {
                Some(step) if is_fixed => bytes += (step as i32).min(0).unsigned_abs(),
                _ => {
                    let message = format!("`{instruction}` moves the stack by an unknown amount");
                    findings.add_at(Rule::Stack, function, packet, message);
                }
            }
        }
    }
    bytes
}

fn direct_calls(library: &Library) -> Calls {
    let mut calls = Calls::new();
    for (caller, function) in library.functions.iter().enumerate() {
        calls.add_node(caller);
        for (_, transfer) in function.transfers() {
            let target = match transfer {
                Transfer::Call(target) => target,
                Transfer::Jump(target) if function.packet_at(target).is_none() => target,
                _ => continue,
            };
            calls.extend(library.function_at(target).map(|callee| (caller, callee)));
        }
    }
    calls
}

fn addresses_taken(library: &Library) -> anyhow::Result<BTreeSet<usize>> {
    let in_data = library.relocations()?.into_iter().map(|found| found.addend);
    let packets = library.functions.iter().flat_map(|found| &found.packets);
    let in_code = packets.flat_map(|packet| packet.pc_relative_addresses());
    let addresses = in_data.chain(in_code);
    let functions = addresses.filter_map(|address| library.function_at(address));
    Ok(functions.collect())
}

fn calls_indirectly(function: &Function) -> bool {
    let mut transfers = function.transfers();
    transfers.any(|(index, transfer)| match transfer {
        Transfer::IndirectCall(_) => true,
        Transfer::IndirectJump(register) => !is_switch(function, index, register),
        _ => false,
    })
}

/// A switch adds its table's address to an entry; a tail call jumps to what it loaded.
fn is_switch(function: &Function, jump: usize, register: u8) -> bool {
    let earlier = function.packets[..jump].iter().rev();
    let mut earlier = earlier.flat_map(|packet| &packet.instructions);
    earlier
        .find(|instruction| instruction.scalar_writes().contains(&register))
        .is_some_and(|instruction| instruction.form() == "R = add(R,R)")
}

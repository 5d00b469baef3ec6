//! Which packet can follow which.

use std::collections::BTreeSet;

use super::{Function, Library, Transfer};

impl Library {
    /// Fills in every packet's successors, and which functions can return.
    pub(super) fn link_packets(&mut self) {
        let returning = self.returning_functions();
        let never_returns =
            |target| self.function_at(target).is_some() && !returning.contains(&target);
        let linked: Vec<_> = self
            .functions
            .iter()
            .map(|function| successors(function, &self.switch_targets(function), never_returns))
            .collect();
        for (function, successors) in self.functions.iter_mut().zip(linked) {
            for (packet, successors) in function.packets.iter_mut().zip(successors) {
                packet.successors = successors;
            }
        }
    }

    /// The packets that the function's jump tables name. An entry is relative to its table.
    fn switch_targets(&self, function: &Function) -> Vec<usize> {
        let packets = function.packets.iter();
        let tables = packets.flat_map(|packet| packet.pc_relative_addresses());
        let entries = tables.flat_map(|table| {
            (table..)
                .step_by(4)
                .map_while(move |at| function.packet_at(table.wrapping_add(self.word_at(at)?)))
        });
        entries.collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn returning_functions(&self) -> BTreeSet<u32> {
        let mut returning = BTreeSet::new();
        loop {
            let known = returning.len();
            for function in &self.functions {
                let leaves = function.transfers().any(|(_, transfer)| match transfer {
                    Transfer::Return | Transfer::IndirectJump(_) => true,
                    Transfer::Jump(target) if function.packet_at(target).is_none() => {
                        returning.contains(&target) || self.function_at(target).is_none()
                    }
                    _ => false,
                });
                if leaves {
                    returning.insert(function.address);
                }
            }
            if returning.len() == known {
                return returning;
            }
        }
    }
}

fn successors(
    function: &Function,
    switch_targets: &[usize],
    never_returns: impl Fn(u32) -> bool,
) -> Vec<Vec<usize>> {
    let mut all = Vec::new();
    for (index, packet) in function.packets.iter().enumerate() {
        let mut next = Vec::new();
        let mut falls_through = index + 1 < function.packets.len();
        for instruction in &packet.instructions {
            let leaves = match instruction.transfer() {
                Some(Transfer::Jump(target)) => {
                    next.extend(function.packet_at(target));
                    true
                }
                Some(Transfer::IndirectJump(_)) => {
                    next.extend(switch_targets);
                    true
                }
                Some(Transfer::Return) => true,
                Some(Transfer::Call(target)) => never_returns(target),
                _ => false,
            };
            falls_through &= !leaves || instruction.is_conditional();
        }
        next.extend(falls_through.then_some(index + 1));
        all.push(next);
    }
    // An inner loop's back edges do not matter to the search for an outer loop's ends.
    for (_, transfer) in function.transfers() {
        if let Transfer::Loop(level, start) = transfer
            && let Some(start) = function.packet_at(start)
        {
            for end in loop_ends(function, &all, level, start) {
                all[end].push(start);
            }
        }
    }
    all
}

/// The ends of hardware loop `level` that can be reached from `start` before it is set up anew.
fn loop_ends(function: &Function, next: &[Vec<usize>], level: usize, start: usize) -> Vec<usize> {
    let mut seen = BTreeSet::from([start]);
    let mut pending = vec![start];
    let mut ends = Vec::new();
    while let Some(index) = pending.pop() {
        let packet = &function.packets[index];
        let sets_up = |transfer| matches!(transfer, Transfer::Loop(other, _) if other == level);
        if packet.ends_loop[level] {
            ends.push(index);
        } else if !packet.transfers().any(sets_up) {
            pending.extend(next[index].iter().filter(|&&next| seen.insert(next)));
        }
    }
    ends
}

//! What one trip of a hot loop costs, from the packets of its function.

use std::collections::BTreeMap;
use std::ops::Add;

use anyhow::{Context, ensure};
use serde::Serialize;

use super::stalls::stalls;
use crate::disassembly::{Function, Instruction, Library, Packet, Transfer};

/// Issue slots of one thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Slots {
    pub packets: u64,
    pub stalls: u64,
    /// HVX loads in those packets.
    pub loads: u64,
}

impl Slots {
    const fn new(packets: u64, stalls: u64) -> Self {
        Self {
            packets,
            stalls,
            loads: 0,
        }
    }

    pub fn total(self) -> u64 {
        self.packets + self.stalls
    }

    fn longer(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |slots| slots.total())
    }
}

impl Add for Slots {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            packets: self.packets + other.packets,
            stalls: self.stalls + other.stalls,
            loads: self.loads + other.loads,
        }
    }
}

/// The longest ways through a function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct LoopCost {
    /// Once round its loop.
    pub trip: Slots,
    /// From its entry to its return, outside the loop.
    pub entry: Slots,
}

/// The path of a function, without generic arguments or the marks of a method.
pub fn plain_name(name: &str) -> String {
    let name = name.strip_prefix('<').unwrap_or(name);
    let mut depth = 0u32;
    let mut plain = String::new();
    for c in name.chars() {
        match c {
            '<' => depth += 1,
            '>' => depth = depth.saturating_sub(1),
            _ if depth == 0 => plain.push(c),
            _ => {}
        }
    }
    let parts = plain.split("::").filter(|part| !part.is_empty());
    let parts = parts.map(|part| part.split(" as ").next().unwrap_or(part));
    parts.collect::<Vec<_>>().join("::")
}

/// Every copy of the function that a dry run calls `name`.
pub fn instances<'a>(library: &'a Library, name: &str) -> impl Iterator<Item = &'a Function> {
    let name = plain_name(name);
    let functions = library.functions.iter();
    functions.filter(move |function| plain_name(&function.name) == name)
}

/// The cost of the dearest copy of a function.
pub fn find(library: &Library, name: &str) -> anyhow::Result<LoopCost> {
    let costs: Vec<_> = instances(library, name)
        .map(measure)
        .collect::<Result<_, _>>()?;
    let dearest = costs.into_iter().max_by_key(|cost| cost.trip.total());
    dearest.context("it is not in the library; is it `#[inline(never)]`, and unlike any other?")
}

/// The kernels' functions that hold HVX and call `memset`, which a constant vector can turn into.
pub fn scalar_fills(functions: &[Function]) -> impl Iterator<Item = &str> {
    let memset = functions.iter().find(|function| function.name == "memset");
    let call = memset.map(|memset| Transfer::Call(memset.address));
    let fills = move |function: &&Function| {
        function.name.contains("hexagon_ops")
            && function.instructions().any(|(_, found)| found.is_hvx())
            && function.transfers().any(|(_, found)| Some(found) == call)
    };
    let filling = functions.iter().filter(fills);
    filling.map(|function| &*function.name)
}

fn is_load(instruction: &Instruction) -> bool {
    instruction.text.contains("= vmem")
}

/// A function's packets in an order in which only the edges that close loops go backward.
struct Flow<'a> {
    function: &'a Function,
    order: Vec<usize>,
    rank: BTreeMap<usize, usize>,
}

impl<'a> Flow<'a> {
    fn new(function: &'a Function) -> Self {
        let mut order = Vec::new();
        let mut seen = vec![false; function.packets.len()];
        seen[0] = true;
        let mut stack = vec![(0, function.packets[0].successors.iter())];
        while let Some((packet, successors)) = stack.last_mut() {
            match successors.find(|&&next| !std::mem::replace(&mut seen[next], true)) {
                Some(&next) => stack.push((next, function.packets[next].successors.iter())),
                None => {
                    order.push(*packet);
                    stack.pop();
                }
            }
        }
        order.reverse();
        let rank = order.iter().copied().zip(0..).collect();
        Self {
            function,
            order,
            rank,
        }
    }

    fn edges(&self) -> impl Iterator<Item = (usize, usize)> {
        let successors = |at: usize| &self.function.packets[at].successors;
        let from = move |&at: &usize| successors(at).iter().map(move |&to| (at, to));
        self.order.iter().flat_map(from)
    }

    fn goes_back(&self, (from, to): (usize, usize)) -> bool {
        self.rank[&to] <= self.rank[&from]
    }

    /// The cost of packet `to` when it follows packet `from`.
    fn step(&self, from: usize, to: usize) -> Slots {
        let (before, after) = (&self.function.packets[from], &self.function.packets[to]);
        let jumps = to != from + 1 && before.ends_loop == [false; 2];
        let loads = after.instructions.iter().filter(|one| is_load(one));
        Slots {
            loads: loads.count() as u64,
            ..Slots::new(1, u64::from(jumps || stalls(before, after)))
        }
    }

    /// The dearest forward path from `start` to each packet that it reaches.
    fn longest(
        &self,
        start: usize,
        cost: impl Fn(usize, usize) -> Slots,
    ) -> BTreeMap<usize, Slots> {
        let mut best = BTreeMap::from([(start, Slots::default())]);
        for (from, to) in self.edges().filter(|&edge| !self.goes_back(edge)) {
            if let Some(&so_far) = best.get(&from) {
                let known = best.entry(to).or_default();
                *known = known.longer(so_far + cost(from, to));
            }
        }
        best
    }

    /// The packets on the forward paths from `head` to `tail`.
    fn between(&self, head: usize, tail: usize) -> Vec<usize> {
        let reached = self.longest(head, |_, _| Slots::default());
        let mut body = vec![tail];
        let edges: Vec<_> = self.edges().filter(|&edge| !self.goes_back(edge)).collect();
        for (from, to) in edges.into_iter().rev() {
            if body.contains(&to) && reached.contains_key(&from) && !body.contains(&from) {
                body.push(from);
            }
        }
        body
    }
}

/// Branches are charged at their dearest. If the compiler has made several loops of one, all that
/// lie on one path are charged for every trip.
pub fn measure(function: &Function) -> anyhow::Result<LoopCost> {
    let flow = Flow::new(function);
    let closing: Vec<_> = flow.edges().filter(|&edge| flow.goes_back(edge)).collect();
    let mut trips: BTreeMap<usize, Slots> = BTreeMap::new();
    let mut inside = Vec::new();
    for &(tail, head) in &closing {
        let body = flow.between(head, tail);
        let packets = || body.iter().map(|&at| &function.packets[at]);
        let instructions = || packets().flat_map(|packet| &packet.instructions);
        if !instructions().any(|instruction| instruction.is_hvx()) {
            continue;
        }
        let nested = |&(_, other): &(usize, usize)| other != head && body.contains(&other);
        ensure!(!closing.iter().any(nested), "its loop holds another loop");
        let is_call = |transfer| matches!(transfer, Transfer::Call(_) | Transfer::IndirectCall(_));
        let calls = packets().flat_map(Packet::transfers).any(is_call);
        ensure!(!calls, "its loop holds a call");
        let paths = flow.longest(head, |from, to| flow.step(from, to));
        let path = paths.get(&tail).context("its loop has two entries")?;
        let known = trips.entry(head).or_default();
        *known = known.longer(*path + flow.step(tail, head));
        inside.extend(body);
    }
    ensure!(
        !trips.is_empty(),
        "it has no HVX loop; is the trip count a constant?"
    );

    let dearest = |cost: &dyn Fn(usize, usize) -> Slots| {
        let paths = flow.longest(0, cost).into_values();
        paths.fold(Slots::default(), Slots::longer)
    };
    let trip = |at| trips.get(&at).copied().unwrap_or_default();
    let outside = |from, to| match inside.contains(&to) {
        true => Slots::default(),
        false => flow.step(from, to),
    };
    Ok(LoopCost {
        trip: trip(0) + dearest(&|_, to| trip(to)),
        entry: Slots::new(1, 0) + dearest(&outside),
    })
}

/// The function's packets, with stalls and the ends of hardware loops marked.
pub fn listing(function: &Function) -> String {
    let mut text = format!("{}:\n", function.name);
    for (at, packet) in function.packets.iter().enumerate() {
        let leads_here = |before: &&Packet| before.successors.contains(&at);
        let mut before = function.packets.iter().filter(leads_here);
        let waits = before.any(|before| stalls(before, packet));
        let mark = if waits { "stall" } else { "" };
        let ends_loop = packet.ends_loop.contains(&true);
        let end = if ends_loop { " :endloop" } else { "" };
        text += &format!("{:6x} {mark:5} {packet}{end}\n", packet.address);
    }
    text
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn packet(text: &str) -> Packet {
        let instruction = |text: &str| Instruction {
            word: 0,
            text: text.trim().into(),
        };
        Packet {
            instructions: text.split(';').map(instruction).collect(),
            ..Packet::default()
        }
    }

    /// Straight-line packets, with hardware loops from each first index to each second.
    fn function(texts: &[&str], loops: &[(usize, usize)]) -> Function {
        let mut packets: Vec<_> = texts.iter().map(|text| packet(text)).collect();
        for at in 1..packets.len() {
            packets[at - 1].successors.push(at);
        }
        for &(head, tail) in loops {
            packets[tail].ends_loop[0] = true;
            packets[tail].successors.push(head);
        }
        Function {
            name: String::new(),
            address: 0,
            packets,
        }
    }

    const TEXTS: [&str; 6] = [
        "r0 = #0",
        "r1 = #0",
        "v1.h = vasl(v0.h,r0)",
        "v2.h = vadd(v1.h,v1.h)",
        "v0 = vxor(v2,v1)",
        "jumpr r31",
    ];

    #[test]
    fn a_stall_across_the_end_of_a_loop_is_charged() {
        let cost = measure(&function(&TEXTS, &[(2, 4)])).unwrap();
        assert_eq!(cost.trip, Slots::new(3, 1));
        assert_eq!(cost.entry, Slots::new(3, 0));
    }

    #[test]
    fn loads_are_counted_and_stores_are_not() {
        let mut texts = TEXTS;
        texts[1] = "v9 = vmem(r2+#0x0)";
        texts[2] = "v1.cur = vmem(r0++#0x1); vmem(r1++#0x1) = v3";
        texts[4] = "if (p0) v5 = vmemu(r0+#0x0); r3 = memw(r4+#0x0)";
        let cost = measure(&function(&texts, &[(2, 4)])).unwrap();
        assert_eq!((cost.trip.loads, cost.entry.loads), (2, 1));
    }

    #[test]
    fn loops_in_a_row_add_up() {
        let cost = measure(&function(&TEXTS, &[(2, 2), (3, 4)])).unwrap();
        assert_eq!(cost.trip, Slots::new(3, 0));
    }

    #[test]
    fn what_cannot_be_counted_is_refused() {
        let refusal = |texts, loops| measure(&function(texts, loops)).unwrap_err().to_string();
        assert!(refusal(&TEXTS, &[]).contains("no HVX loop"));
        assert!(refusal(&TEXTS, &[(2, 4), (3, 3)]).contains("another loop"));
        let mut calling = TEXTS;
        calling[3] = "call 0x40";
        assert!(refusal(&calling, &[(2, 4)]).contains("a call"));
    }

    #[test]
    fn a_fill_beside_hvx_is_found() {
        let named = |name: &str, address, texts: &[&str]| Function {
            name: name.into(),
            address,
            ..function(texts, &[])
        };
        let functions = [
            named("hexagon_ops::fills", 0x10, &[TEXTS[2], "call 0x40"]),
            named("hexagon_ops::calls", 0x20, &[TEXTS[2], "call 0x30"]),
            named("hexagon_ops::scalar", 0x30, &["call 0x40"]),
            named("memset", 0x40, &["jumpr r31"]),
        ];
        assert!(scalar_fills(&functions).eq(["hexagon_ops::fills"]));
    }

    #[test]
    fn symbols_and_type_names_agree() {
        for name in [
            "<ops::Norm>::scale::<4>",
            "ops::Norm<'_>::scale<4>",
            "ops::Norm::scale",
        ] {
            assert_eq!(plain_name(name), "ops::Norm::scale");
        }
    }
}

//! Finds how often a loop runs, by carrying out the integer arithmetic whose operands are constants.

use std::collections::HashMap;
use std::ops::Range;

use super::listing::Instruction;

const MOST_TRIPS: usize = 1024;

/// The trips of the loop `span`, unless they depend on something that only a run knows.
pub fn trips(code: &[Instruction], span: Range<usize>) -> Option<usize> {
    // Only the straight code before the loop is sure to have run.
    let joins = code.iter().filter_map(|one| one.target);
    let entry = joins.filter(|&target| target < span.start).max();
    let before = entry.unwrap_or(0)..span.start;
    let mut known = Known::default();
    for (one, is_sure) in steps(code, before) {
        known.execute(one, is_sure);
    }
    let body = steps(code, span.clone());
    for trip in 1..=MOST_TRIPS {
        for &(one, is_sure) in &body {
            let Some(target) = one.target else {
                known.execute(one, is_sure);
                continue;
            };
            let leaves = if target == span.start {
                !known.takes(one)?
            } else {
                !span.contains(&target) && known.takes(one)?
            };
            if leaves {
                return is_sure.then_some(trip);
            }
        }
    }
    None
}

/// The instructions of `span`, each with whether it runs exactly once: no branch passes over it, and no
/// predicate covers it.
fn steps<'a>(code: &'a [Instruction], span: Range<usize>) -> Vec<(&'a Instruction<'a>, bool)> {
    let mut is_sure = vec![true; code.len()];
    let mut is_predicated = false;
    for at in span.clone() {
        match (code[at].name(), code[at].target) {
            ("predt" | "predf", _) => is_predicated = true,
            ("prede", _) => is_predicated = false,
            (_, Some(target)) if target > span.start && target < span.end => {
                is_sure[at.min(target)..at.max(target)].fill(false);
            }
            _ => {}
        }
        is_sure[at] &= !is_predicated;
    }
    span.map(|at| (&code[at], is_sure[at])).collect()
}

/// The registers whose values are known.
#[derive(Default)]
struct Known<'a>(HashMap<Register<'a>, u32>);

/// A file, such as `r` or `p`, and an index into it: `r1.y` is 5.
type Register<'a> = (&'a str, usize);

fn register(name: &str) -> Option<Register<'_>> {
    // A predicate is written as `up0` by the unit that a wave shares, and read as `p0`.
    let (vector, component) = name.trim_start_matches('u').split_once('.')?;
    let (file, number) = vector.split_at(vector.find(|c: char| c.is_ascii_digit())?);
    Some((
        file,
        4 * number.parse::<usize>().ok()? + "xyzw".find(component)?,
    ))
}

impl<'a> Known<'a> {
    fn value(&self, operand: &str) -> Option<u32> {
        if let Some(register) = register(operand) {
            return self.0.get(&register).copied();
        }
        match operand.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16).ok(),
            None => operand.parse::<i64>().ok().map(|value| value as u32),
        }
    }

    fn takes(&self, branch: &Instruction) -> Option<bool> {
        match (branch.name(), branch.operands[0]) {
            ("jump", _) => Some(true),
            ("br", predicate) => {
                let holds = self.value(predicate.trim_start_matches('!'))? != 0;
                Some(holds != predicate.starts_with('!'))
            }
            _ => None,
        }
    }

    fn execute(&mut self, one: &Instruction<'a>, is_sure: bool) {
        let Some((file, first)) = register(one.operands[0]).filter(|_| one.target.is_none()) else {
            return;
        };
        let is_plain = is_sure && one.issues == 1 && !one.is_modified;
        let result = self.result(one).filter(|_| is_plain);
        let is_load = one.name().starts_with("ld") || one.name().contains("sam");
        for index in first..first + if is_load { 4 } else { one.issues } {
            self.0.remove(&(file, index));
        }
        self.0.extend(result.map(|value| ((file, first), value)));
    }

    fn result(&self, one: &Instruction) -> Option<u32> {
        let a = self.value(one.operands.get(1)?)?;
        if one.opcode == "mov.u32u32" {
            return Some(a);
        }
        let b = self.value(one.operands.get(2)?)?;
        let order = match one.opcode.split('.').collect::<Vec<_>>()[..] {
            ["add", "u" | "s"] => return Some(a.wrapping_add(b)),
            ["sub", "u" | "s"] => return Some(a.wrapping_sub(b)),
            ["or", "b"] => return Some(a | b),
            ["and", "b"] => return Some(a & b),
            ["shl", "b"] => return Some(a.wrapping_shl(b)),
            ["cmps", "u", _] => a.cmp(&b),
            ["cmps", "s", _] => a.cast_signed().cmp(&b.cast_signed()),
            _ => return None,
        };
        let holds = match one.opcode.rsplit('.').next()? {
            "eq" => order.is_eq(),
            "ne" => order.is_ne(),
            "lt" => order.is_lt(),
            "le" => order.is_le(),
            "gt" => order.is_gt(),
            "ge" => order.is_ge(),
            _ => return None,
        };
        Some(holds.into())
    }
}

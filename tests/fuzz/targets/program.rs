//! What happens to a program before any kernel runs: the parser, the checks of a run, the NPU's plan.
//!
//! An input is whole records. The bytes that are left over give the run's lengths and buffers.

#![no_main]

mod seeds;

use heterovdiff_layout::program::{Binding, Builder, Cause, Program, Record, code, limits};
use heterovdiff_reference::Rng;
use heterovdiff_reference::program::{conformance_where, random};
use hexagon_ops::program::{Prepared, plan_bytes};

const RECORD: usize = size_of::<Record>();

fn valid_programs() -> impl Iterator<Item = Vec<u8>> {
    let cases = conformance_where(2, |_| true).chain((0..50).map(random::valid));
    cases.map(|case| {
        let (program, lengths) = case.runs().next().unwrap();
        let mut run = [0_u32; 2 * limits::LENGTHS];
        run.iter_mut()
            .zip(lengths)
            .for_each(|(word, &length)| *word = length as u32);
        [program.as_bytes(), bytemuck::cast_slice(&run)].concat()
    })
}

fn check(records: &[u8], run: &[usize]) {
    let program = match Program::parse(records) {
        Ok(program) => program,
        Err(error) => {
            assert!(!error.to_string().is_empty());
            // The operation that is blamed is the first that is wrong.
            return assert!(Program::parse(&records[..error.operation * RECORD]).is_ok());
        }
    };
    let mut builder = Builder::new();
    for one in program.operations() {
        builder.write(one.op, one.output);
    }
    let rebuilt = builder.program().unwrap();
    assert!(rebuilt.operations().eq(program.operations()));
    assert_eq!(program.operations().count(), program.len());
    check_run(program, run);

    let mut plan = vec![0xFF; plan_bytes(program) + 1];
    let prepared = Prepared::new(program, &mut plan[1..]).unwrap();
    assert!(prepared.scratch_bytes() > 0);
}

/// The words after the lengths say where each slot's buffer starts, and how much it lacks.
fn check_run(program: Program<'_>, run: &[usize]) {
    let (lengths, changes) = run.split_at(run.len().min(limits::LENGTHS));
    let mut needed = [0; limits::SLOTS];
    for access in program.operations().flat_map(|one| one.accesses(&[])) {
        needed[access.slot] = access.bytes.end.max(needed[access.slot]);
    }
    let buffer = |slot: usize| {
        let change = changes.get(slot).copied().unwrap_or(0);
        let memory = if change % 2 == 0 { slot as u64 } else { 0 };
        let bytes = needed[slot].checked_sub(change >> 16)?;
        let (start, writable) = (change & 0xFFFC, change & 2 == 0);
        Some(Binding::new(memory, start, bytes, writable))
    };
    match program.check_run(&buffer, lengths) {
        Ok(()) => {
            for access in program.operations().flat_map(|one| one.accesses(lengths)) {
                let buffer = buffer(access.slot).unwrap();
                assert!(access.bytes.end <= buffer.bytes.min(limits::END));
                assert!((buffer.start + access.bytes.start).is_multiple_of(access.align));
                assert!(buffer.writable || !access.written);
            }
        }
        Err(error) => {
            assert!(error.operation < program.len() && !error.to_string().is_empty());
            let is_sound = changes.iter().all(|&change| change == 0);
            let cause = error.cause;
            let blames_lengths = matches!(cause, Cause::Length { .. } | Cause::Invalid("cache", _));
            assert!(!is_sound || blames_lengths);
        }
    }
}

/// Restates what records repeat, since most changes would otherwise end at the check of that.
fn restate(bytes: &[u8]) -> Vec<Record> {
    let mut records: Vec<Record> = bytes
        .chunks(RECORD)
        .map(bytemuck::pod_read_unaligned)
        .collect();
    for number in 0..records.len() {
        let (earlier, [record, ..]) = records.split_at_mut(number) else {
            unreachable!()
        };
        record.size = Record::EMPTY.size;
        if record.output.place == code::LOCAL {
            record.output.index = number as u32;
        }
        for operand in &mut record.operands {
            if operand.place == code::LOCAL
                && let Some(maker) = earlier.get(operand.index as usize)
            {
                *operand = maker.output;
            }
        }
    }
    records
}

libfuzzer_sys::fuzz_target!(init: seeds::plant(valid_programs()), |bytes: &[u8]| {
    let (records, run) = bytes.split_at(bytes.len() / RECORD * RECORD);
    let words = run.as_chunks().0.iter();
    let run: Vec<_> = words.map(|&word| u32::from_le_bytes(word) as usize).collect();
    check(bytes, &run);
    check(bytemuck::cast_slice(&restate(records)), &run);
});

libfuzzer_sys::fuzz_mutator!(|bytes: &mut [u8], len: usize, most: usize, seed: u32| {
    let (mut rng, records) = (Rng::new(seed.into()), len / RECORD);
    match rng.below(4) {
        _ if records == 0 => return libfuzzer_sys::fuzzer_mutate(bytes, len, most),
        0 => return libfuzzer_sys::fuzzer_mutate(bytes, len, most),
        1 => random::mutate(&mut bytes[..len], &mut rng),
        // Changes a size in all the tensors that have it.
        2 => {
            let (words, _) = bytes[..len].as_chunks_mut::<4>();
            let sizes: Vec<_> = words
                .iter()
                .filter(|&&word| u32::from_le_bytes(word) > code::COPY)
                .collect();
            let old = sizes
                .get(rng.below(sizes.len()))
                .map_or([0; 4], |&&word| word);
            let mut new = old;
            random::mutate(&mut new, &mut rng);
            words
                .iter_mut()
                .filter(|word| **word == old)
                .for_each(|word| *word = new);
        }
        // Repeats an operation, in place of another or before it.
        _ => {
            let [from, to] = [(); 2].map(|()| rng.below(records) * RECORD);
            let grows = len + RECORD <= most && rng.below(2) == 0;
            let record = bytes[from..][..RECORD].to_vec();
            if grows {
                bytes.copy_within(to..len, to + RECORD);
            }
            bytes[to..][..RECORD].copy_from_slice(&record);
            return len + usize::from(grows) * RECORD;
        }
    }
    len
});

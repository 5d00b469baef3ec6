//! The kernels inside someone else's runtime.

#![allow(
    unsafe_code,
    deprecated,
    reason = "these tests are a caller's own OpenCL 1.2 code"
)]

use std::ptr;

use adreno_kernels::launcher::{Buffer, Error, Launcher};
use adreno_kernels::{Attention, Element, Plan};
use heterovdiff_reference::attention::{Problem, Shape};
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::memory::{self, CL_MEM_READ_ONLY, CL_MEM_READ_WRITE, ClMem};

use crate::attention::tensors;
use crate::support::{context, launcher};

#[path = "../../examples/plan_only.rs"]
#[allow(dead_code, reason = "its `main` is for `cargo run`")]
mod plan_only;

const ROWS: usize = 70;
const BYTES: usize = ROWS * 128 * size_of::<f32>();

/// A problem, its plan, and the output of our own launcher.
fn example() -> (Problem, Plan, Vec<f32>) {
    let problem = Problem::gaussian(Shape::new(ROWS, ROWS, 1, 128), 1);
    let attention = Attention::new(ROWS, ROWS, 1, 128, Element::F32);
    let mut launcher = launcher();
    let kernels = launcher.likely_kernels();
    let output = launcher.attend(&kernels, &attention, tensors(&problem));
    (problem, attention.plan(&kernels).unwrap(), output.unwrap())
}

/// A view of `bytes` of `parent`, whose own wrapper is gone when this returns.
fn part(parent: &memory::Buffer<u8>, flags: u64, offset: usize, bytes: usize) -> Buffer {
    // SAFETY: the range lies in the parent, and the sub-buffer is alive during the call.
    unsafe {
        let part = parent.create_sub_buffer(flags, offset, bytes).unwrap();
        Buffer::from_raw(part.get()).unwrap()
    }
}

#[test]
fn a_plan_alone_is_enough_to_run_the_kernels() {
    let (problem, plan, expected) = example();
    let inputs = [("q", &*problem.q), ("k", &problem.k), ("v", &problem.v)];
    let output = plan_only::run(&context(), &plan, &inputs).unwrap();
    assert_eq!(output, expected);
}

#[test]
fn the_callers_queue_and_buffers_are_checked_and_profiling_changes_no_bit() {
    let (problem, plan, expected) = example();
    let context = context();
    let queue = CommandQueue::create_default(&context, 0).unwrap();
    // SAFETY: the queue is alive during the call, and the buffer has no host pointer.
    let (mut theirs, memory) = unsafe {
        let memory =
            memory::Buffer::<u8>::create(&context, CL_MEM_READ_WRITE, 4 * BYTES, ptr::null_mut());
        (Launcher::on_queue(queue.get()).unwrap(), memory.unwrap())
    };
    drop(queue);
    let [q, k, v, output] =
        [0, 1, 2, 3].map(|index| part(&memory, CL_MEM_READ_WRITE, index * BYTES, BYTES));
    for (buffer, values) in [&q, &k, &v].into_iter().zip(tensors(&problem)) {
        theirs.write(buffer, values).unwrap();
    }

    let needs = plan
        .buffers()
        .iter()
        .filter(|need| need.role == adreno_kernels::Role::Scratch);
    let scratch: Vec<_> = needs
        .map(|need| (need.name, theirs.buffer(need.bytes).unwrap()))
        .collect();
    let mut buffers = vec![("output", &output), ("q", &q), ("k", &k), ("v", &v)];
    buffers.extend(scratch.iter().map(|(name, buffer)| (*name, buffer)));
    theirs.run(&plan, &buffers).unwrap();
    // This queue has no profiling, and ours has.
    assert_eq!(theirs.download::<f32>(&output).unwrap(), expected);
    assert_eq!(
        theirs.scratch_bytes(),
        size_of::<u32>(),
        "only the status is the launcher's"
    );

    let near_end = |flags, back, bytes| part(&memory, flags, 3 * BYTES - back, bytes);
    let bad_outputs = [
        (near_end(CL_MEM_READ_WRITE, 0, BYTES - 4), "are needed"),
        (near_end(CL_MEM_READ_WRITE, 512, BYTES), "overlaps"),
        (near_end(CL_MEM_READ_ONLY, 0, BYTES), "read-only"),
        (launcher().buffer(BYTES).unwrap(), "another context"),
    ];
    let mut refuses = |buffers: &[(&str, &Buffer)], cause: &str| {
        let outcome = theirs.run(&plan, buffers);
        assert!(
            matches!(&outcome, Err(Error::Invalid(text)) if text.contains(cause)),
            "{cause}: {outcome:?}"
        );
    };
    for (bad, cause) in &bad_outputs {
        refuses(&[&[("output", bad)], &buffers[1..]].concat(), cause);
    }
    refuses(&buffers[1..], "`output` is missing");
    refuses(&[("queries", &q)], "no buffer `queries`");
}

#[test]
fn a_null_or_out_of_order_queue_is_refused() {
    let queue =
        CommandQueue::create_default(&context(), CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE).unwrap();
    for queue in [queue.get(), ptr::null_mut()] {
        // SAFETY: the queue is alive or null.
        let outcome = unsafe { Launcher::on_queue(queue) };
        assert!(matches!(outcome, Err(Error::Invalid(_))));
    }
}

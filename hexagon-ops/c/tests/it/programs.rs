//! Programs on the caller's memory.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use heterovdiff_layout::program::{self as rust, Element, Record};
use hexagon_ops_c::*;

use crate::{Memory, Outcome, outcome, succeeds};

const ROWS: usize = 3;
const WIDTH: usize = 40;

fn operation(kind: u32, given: &[Tensor], output: Tensor) -> Operation {
    let mut operation: Operation = bytemuck::cast(Record::EMPTY);
    (operation.kind, operation.output) = (kind, output);
    operation.operands[..given.len()].copy_from_slice(given);
    operation
}

fn rows() -> Shape {
    Shape {
        tokens: 100,
        tokens_length: 1,
        channels: WIDTH as u32,
        ..Shape::default()
    }
}

/// `x = relu(x weights) + x`, with `x` in slot 2 and nothing in slot 1.
fn residual() -> [Operation; 3] {
    let x = unsafe { hvd_dense(2, 0, HVD_F32, &rows()) };
    let [product, positive] = [0, 1].map(|number| unsafe { hvd_local(number, HVD_F16, &rows()) });
    let weights = hvd_int8_matrix(0, 128, WIDTH, WIDTH);
    [
        operation(HVD_OP_GEMM, &[x, weights], product),
        operation(HVD_OP_RELU, &[product], positive),
        operation(HVD_OP_ADD, &[positive, x], x),
    ]
}

fn input() -> Vec<f32> {
    (0..ROWS * WIDTH).map(|at| at as f32 - 60.0).collect()
}

/// Copies `values` to memory that the test may change.
fn store<T: Copy>(memory: &mut Memory, values: &[T]) -> *mut T {
    let first = memory.buffer(size_of_val(values)).data.cast::<T>();
    unsafe { first.copy_from(values.as_ptr(), values.len()) };
    first
}

/// A run of [`residual`] that doubles each positive value, in just the memory that is asked for.
fn good(memory: &mut Memory) -> (Npu, ProgramArgs) {
    let program = residual();
    let (operations, mut bytes) = (store(memory, &program), 0);
    succeeds(|message| unsafe { hvd_program_slot_bytes(operations, 3, 0, &mut bytes, message) });
    let weights = memory.buffer(bytes);
    let identity = Vec::from_iter((0..WIDTH * WIDTH).map(|at| f32::from(at % (WIDTH + 1) == 0)));
    let (matrix, values) = (&program[0].operands[1], identity.as_ptr());
    succeeds(|to| unsafe { hvd_quantise_matrix(matrix, values, identity.len(), &weights, to) });
    succeeds(|message| unsafe { hvd_program_plan_bytes(operations, 3, &mut bytes, message) });
    let nothing = Buffer {
        data: null_mut(),
        bytes: 0,
    };
    let buffers = [weights, nothing, memory.floats(&input())];
    let mut args = ProgramArgs {
        size: size_of::<ProgramArgs>(),
        operations,
        operation_count: 3,
        buffers: store(memory, &buffers),
        buffer_count: 3,
        lengths: store(memory, &[ROWS]),
        length_count: 1,
        plan: memory.buffer(bytes),
        scratch: nothing,
        should_cancel: None,
        user: null_mut(),
    };
    let npu = memory.provide(&mut args, |args| &mut args.scratch, hvd_program_needs);
    (npu, args)
}

fn run(npu: &Npu, args: &ProgramArgs) -> Outcome {
    outcome(|message| unsafe { hvd_program_run(npu, args, message) })
}

fn slot<'a>(args: &ProgramArgs, slot: usize) -> &'a mut Buffer {
    unsafe { &mut *args.buffers.cast_mut().add(slot) }
}

fn x<'a>(args: &ProgramArgs) -> &'a mut [f32] {
    unsafe { std::slice::from_raw_parts_mut(slot(args, 2).data.cast(), ROWS * WIDTH) }
}

#[test]
fn the_helpers_make_the_records_that_rust_makes() {
    let shape = Shape {
        batches: 2,
        heads: 3,
        ..rows()
    };
    let new = unsafe { hvd_dense(4, 6, HVD_BF16, &shape) };
    let keys = unsafe { hvd_key_cache(1, 4096, HVD_F32, &shape) };
    let values = unsafe { hvd_value_cache(&keys) };
    let local = unsafe { hvd_local(2, HVD_F16, &shape) };
    let found = [
        operation(HVD_OP_APPEND, &[new], keys),
        operation(HVD_OP_APPEND, &[new], values),
        operation(HVD_OP_EXP2, &[new], local),
    ];

    let shape = rust::Shape::rows(rust::Size::variable(0, 100), WIDTH);
    let shape = shape.with_batches(2).with_heads(3);
    let new = rust::Tensor::new(4, Element::BF16, shape).at(6);
    let mut records = [Record::EMPTY; 3];
    let mut builder = rust::Builder::in_place(&mut records);
    for half in rust::Tensor::cache(1, 4096, Element::F32, shape) {
        builder.write(rust::Op::Append(new), half);
    }
    builder.local(rust::Op::Exp2(new));
    let program = builder.program().unwrap();
    assert_eq!(bytemuck::cast_slice::<_, u8>(&found), program.as_bytes());
    let ends = [&raw const values, &raw const local, null()];
    let ends = ends.map(|tensor| unsafe { hvd_tensor_end(tensor) });
    assert_eq!(ends, [program.buffer_bytes(1), 0, 0]);
}

#[test]
fn a_program_runs_in_the_memory_that_it_asks_for() {
    let memory = &mut Memory::default();
    let (npu, args) = good(memory);
    run(&npu, &args).succeeds();
    for (found, given) in x(&args).iter().zip(input()) {
        let expected = given + given.max(0.0);
        assert!((found - expected).abs() <= 0.002 * given.abs(), "{found}");
    }
}

#[test]
fn a_bad_run_names_its_cause_and_writes_nothing() {
    let spoilt = |spoil: &dyn Fn(&mut Npu, &mut ProgramArgs)| {
        let memory = &mut Memory::default();
        let (mut npu, mut args) = good(memory);
        let values = x(&args);
        spoil(&mut npu, &mut args);
        let outcome = run(&npu, &args);
        assert_eq!(values, input());
        outcome
    };
    spoilt(&|_, a| a.operations = null()).fails(HVD_NULL, "operations");
    spoilt(&|_, a| a.buffers = null()).fails(HVD_NULL, "buffers");
    spoilt(&|_, a| a.lengths = null()).fails(HVD_NULL, "lengths");
    spoilt(&|_, a| slot(a, 0).data = null_mut()).fails(HVD_NULL, "slot");
    spoilt(&|_, a| a.size -= 1).fails(HVD_STRUCT_SIZE, "args");
    spoilt(&|_, a| a.plan.bytes -= 1).fails(HVD_TOO_SHORT, "plan");
    spoilt(&|_, a| a.scratch.bytes -= 1).fails(HVD_TOO_SHORT, "scratch");
    spoilt(&|npu, _| npu.vtcm.bytes = 100).fails(HVD_TOO_SHORT, "VTCM");
    spoilt(&|_, a| a.operation_count = usize::MAX).fails(HVD_INVALID, "address");
    spoilt(&|_, a| *slot(a, 0) = a.scratch).fails(HVD_OVERLAP, "scratch");
    spoilt(&|_, a| *slot(a, 2) = a.plan).fails(HVD_OVERLAP, "plan");
    spoilt(&|npu, a| *slot(a, 0) = npu.vtcm).fails(HVD_OVERLAP, "vtcm");
    spoilt(&|_, a| slot(a, 2).data = a.operations.cast_mut().cast())
        .fails(HVD_OVERLAP, "operations");
    let refused = |words, spoil: &dyn Fn(&mut ProgramArgs)| {
        spoilt(&|_, args| spoil(args)).fails(HVD_REFUSED, words);
    };
    refused("operation 1: the kind", &|a| unsafe {
        (*a.operations.cast_mut().add(1)).kind = 0;
    });
    refused("operation 0 (GEMM): length 0", &|a| a.length_count = 0);
    refused("operation 0 (GEMM): slot 2", &|a| a.buffer_count = 2);
    refused("operation 0 (GEMM): slot 0", &|a| slot(a, 0).bytes -= 1);
    refused("operation 2 (add): the buffer of slot 2", &|a| {
        *slot(a, 2) = *slot(a, 0);
    });
    refused("aligned", &|a| {
        slot(a, 2).data = slot(a, 2).data.wrapping_byte_add(2);
    });
}

#[test]
fn values_that_fp16_cannot_hold_give_their_codes() {
    for (value, status) in [(70_000.0, HVD_OVERFLOW), (f32::NAN, HVD_NOT_FINITE)] {
        let memory = &mut Memory::default();
        let (npu, args) = good(memory);
        x(&args)[7] = value;
        run(&npu, &args).fails(status, "operation 0 (GEMM)");
    }
}

#[test]
fn a_run_is_cancelled_between_operations() {
    unsafe extern "C" fn has_changed(x: *mut c_void) -> i32 {
        i32::from(unsafe { x.cast::<f32>().read() } != input()[0])
    }
    let memory = &mut Memory::default();
    let (npu, mut args) = good(memory);
    let tensor = residual()[2].output;
    let double = operation(HVD_OP_ADD, &[tensor, tensor], tensor);
    args.operations = store(memory, &[double; 3]);
    args.should_cancel = Some(has_changed);
    args.user = slot(&args, 2).data;
    run(&npu, &args).fails(HVD_CANCELLED, "operation 1 (add): cancelled");
    assert_eq!(x(&args)[0], 2.0 * input()[0]);
}

#[test]
fn quantising_refuses_what_does_not_fit() {
    let (memory, values) = (&mut Memory::default(), [1.0; 6]);
    let (matrix, room) = (hvd_int8_matrix(0, 128, 2, 3), memory.buffer(128 + 36 * 32));
    let quantise = |matrix: Tensor, values: &[f32], lacking| {
        let mut room = room;
        room.bytes -= lacking;
        let (first, count) = (values.as_ptr(), values.len());
        outcome(|to| unsafe { hvd_quantise_matrix(&matrix, first, count, &room, to) })
    };
    quantise(matrix, &values, 1).fails(HVD_TOO_SHORT, "buffer");
    quantise(matrix, &values[1..], 0).fails(HVD_INVALID, "weights");
    quantise(matrix, &[f32::NAN; 6], 0).fails(HVD_NOT_FINITE, "weights");
    quantise(residual()[2].output, &values, 0).fails(HVD_INVALID, "matrix");
}

//! Bad arguments give a code, and a message that names them.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};

use half::f16;
use heterovdiff_reference::Rng;
use hexagon_ops_c::*;

use crate::kernels::{attend, attention, exact_weights, gemm, multiply};
use crate::{Memory, Outcome, outcome, succeeds};

/// A buffer of a call: its name, whether it needs alignment, whether it is written, and its place.
type Place<T> = (
    &'static str,
    bool,
    bool,
    fn(&mut T) -> (&mut *mut c_void, &mut usize),
);

macro_rules! place {
    ($name:literal, aligned: $aligned:literal, written: $written:literal, $($field:tt).+) => {
        ($name, $aligned, $written, |all| (&mut all.$($field).+.data, &mut all.$($field).+.bytes))
    };
}

/// Spoils each buffer of a good call in each way, and lays each written one over each other one.
fn spoil<T: Copy>(
    mut good: (Npu, T),
    places: &[Place<(Npu, T)>],
    call: impl Fn(&Npu, &T) -> Outcome,
) {
    let vtcm: Place<(Npu, T)> = place!("vtcm", aligned: false, written: true, 0.vtcm);
    let places = [places, &[vtcm]].concat();
    let memory = &mut Memory::default();
    let shared = memory.buffer(HVD_VTCM_ENOUGH);
    for &(name, aligned, written, place) in &places {
        let with = |change: &dyn Fn(&mut *mut c_void, &mut usize)| {
            let mut bad = good;
            let (data, bytes) = place(&mut bad);
            change(data, bytes);
            bad
        };
        let run = |bad: (Npu, T)| call(&bad.0, &bad.1);
        run(with(&|data, _| *data = null_mut())).fails(HVD_NULL, name);
        if name == "vtcm" {
            run(with(&|_, bytes| *bytes = 100)).fails(HVD_TOO_SHORT, "VTCM");
        } else {
            run(with(&|_, bytes| *bytes -= 1)).fails(HVD_TOO_SHORT, name);
        }
        if aligned {
            run(with(&|data, _| *data = data.wrapping_byte_add(1))).fails(HVD_MISALIGNED, name);
        }
        for &(other, _, _, other_place) in places.iter().filter(|other| written && other.0 != name)
        {
            let mut bad = with(&|data, _| *data = shared.data);
            *other_place(&mut bad).0 = shared.data;
            run(bad).fails(HVD_OVERLAP, name);
            run(bad).fails(HVD_OVERLAP, other);
        }
    }
    call(&good.0, &good.1).succeeds();
    good.0.size -= 1;
    call(&good.0, &good.1).fails(HVD_STRUCT_SIZE, "npu");
}

#[test]
fn every_buffer_of_attention_is_checked() {
    let memory = &mut Memory::default();
    let (npu, args, _) = attention(memory);
    let places: [Place<(Npu, Attention)>; _] = [
        place!("queries", aligned: true, written: false, 1.queries),
        place!("keys", aligned: true, written: false, 1.keys),
        place!("values", aligned: true, written: false, 1.values),
        place!("mask", aligned: true, written: false, 1.mask),
        place!("output", aligned: true, written: true, 1.output),
        place!("scratch", aligned: false, written: true, 1.scratch),
    ];
    spoil((npu, args), &places, attend);
}

#[test]
fn every_buffer_of_gemm_is_checked() {
    let memory = &mut Memory::default();
    let (npu, args, _) = gemm(memory, [HVD_F32, HVD_F16]);
    let places: [Place<(Npu, Gemm)>; _] = [
        place!("input", aligned: true, written: false, 1.input),
        place!("weights", aligned: true, written: false, 1.weights),
        place!("bias", aligned: true, written: false, 1.bias),
        place!("adapter_down", aligned: true, written: false, 1.adapter_down),
        place!("adapter_up", aligned: true, written: false, 1.adapter_up),
        place!("output", aligned: true, written: true, 1.output),
        place!("scratch", aligned: false, written: true, 1.scratch),
    ];
    spoil((npu, args), &places, multiply);
}

#[test]
fn every_buffer_of_the_other_kernels_is_checked() {
    macro_rules! check {
        ($npu:expr, $function:ident($from:ident = $source:expr, $to:ident = $result:expr)) => {{
            let places: [Place<(Npu, (_, _))>; 2] = [
                (stringify!($from), true, false, |all| first(&mut all.1.0)),
                (stringify!($to), true, true, |all| first(&mut all.1.1)),
            ];
            spoil(($npu, ($source, $result)), &places, |npu, (from, to)| {
                outcome(|message| unsafe { $function(npu, from, to, message) })
            });
        }};
    }
    /// A matrix and weights both start as a buffer does.
    fn first<T>(argument: &mut T) -> (&mut *mut c_void, &mut usize) {
        let Buffer { data, bytes } = unsafe { &mut *std::ptr::from_mut(argument).cast() };
        (data, bytes)
    }
    let memory = &mut Memory::default();
    let npu = memory.npu(hvd_elementwise_vtcm_bytes());
    let [floats, halves, more] =
        [HVD_F32, HVD_F16, HVD_F16].map(|element| memory.zeros(element, 3, 5));
    let weights = memory.weights(32, &exact_weights(&mut Rng::new(1), 32, 32));
    let tile = memory.buffer(2048);
    check!(npu, hvd_cast(input = floats, output = halves));
    check!(npu, hvd_exp2(input = halves, output = more));
    check!(npu, hvd_dequant(weights = weights, tiles = tile));
    check!(npu, hvd_to_tiles(input = floats, tiles = tile));
    check!(npu, hvd_from_tiles(tiles = tile, output = halves));
}

#[test]
fn buffers_may_touch_but_not_share_a_byte() {
    let memory = &mut Memory::default();
    let npu = memory.npu(hvd_elementwise_vtcm_bytes());
    let input = Matrix {
        columns: 8,
        ..memory.zeros(HVD_F16, 1, 16)
    };
    let at = |bytes| Matrix {
        data: input.data.wrapping_byte_add(bytes),
        ..input
    };
    outcome(|message| unsafe { hvd_exp2(&npu, &input, &at(14), message) })
        .fails(HVD_OVERLAP, "output");
    succeeds(|message| unsafe { hvd_exp2(&npu, &input, &at(16), message) });
}

#[test]
fn null_and_misaligned_structs_are_refused() {
    let memory = &mut Memory::default();
    let (npu, args, _) = attention(memory);
    let odd = (&raw const args).wrapping_byte_add(1);
    outcome(|message| unsafe { hvd_attention(null(), &args, message) }).fails(HVD_NULL, "npu");
    outcome(|message| unsafe { hvd_attention(&npu, null(), message) }).fails(HVD_NULL, "args");
    outcome(|message| unsafe { hvd_attention(&npu, odd, message) }).fails(HVD_MISALIGNED, "args");
    outcome(|to| unsafe { hvd_attention_needs(&args, null_mut(), to) }).fails(HVD_NULL, "needs");
    outcome(|message| unsafe { hvd_exp2(&npu, null(), null(), message) }).fails(HVD_NULL, "input");
    outcome(|message| unsafe { hvd_quantise(null(), null(), message) }).fails(HVD_NULL, "values");
    assert_eq!(unsafe { hvd_gemm(null(), null(), null_mut()) }, HVD_NULL);
}

#[test]
fn a_longer_struct_is_accepted_while_its_new_fields_are_zero() {
    #[repr(C)]
    struct Later(Attention, usize);
    let memory = &mut Memory::default();
    let (npu, mut args, _) = attention(memory);
    args.size = size_of::<Later>();
    let call = |later: Later| {
        outcome(|message| unsafe { hvd_attention(&npu, (&raw const later).cast(), message) })
    };
    call(Later(args, 0)).succeeds();
    call(Later(args, 1)).fails(HVD_STRUCT_SIZE, "args");
}

#[test]
fn bad_sizes_and_values_are_named() {
    let memory = &mut Memory::default();
    let (npu, good, _) = attention(memory);
    let changed = |change: fn(&mut Attention)| {
        let mut args = good;
        change(&mut args);
        attend(&npu, &args)
    };
    changed(|args| args.size = 0).fails(HVD_STRUCT_SIZE, "args");
    changed(|args| args.head_dim = 0).fails(HVD_INVALID, "head_dim");
    changed(|args| args.head_dim = 16).fails(HVD_INVALID, "head size");
    changed(|args| args.flags = 2).fails(HVD_INVALID, "flags");
    changed(|args| args.scale = -1.0).fails(HVD_INVALID, "scale");
    changed(|args| args.keys.element = HVD_F32).fails(HVD_INVALID, "keys");
    changed(|args| args.keys.stride = 5).fails(HVD_INVALID, "stride");
    changed(|args| args.values.rows -= 1).fails(HVD_INVALID, "value");
    changed(|args| args.output.stride = usize::MAX).fails(HVD_TOO_SHORT, "output");
    changed(|args| args.queries.rows = usize::MAX).fails(HVD_TOO_SHORT, "queries");
    unsafe { good.mask.data.cast::<f16>().write(f16::NAN) };
    attend(&npu, &good).fails(HVD_NOT_FINITE, "attention");
    let (npu, args, _) = gemm(memory, [HVD_F32; 2]);
    unsafe { args.input.data.cast::<f32>().write(1e6) };
    multiply(&npu, &args).fails(HVD_OVERFLOW, "FP16");
}

/// Sets each pair of `sizes` to each pair of extremes. On the DSP a panic ends the caller's process.
fn survives_extremes<T: Copy>(
    good: T,
    sizes: &[fn(&mut T) -> &mut usize],
    call: impl Fn(&T, *mut Message) -> Status,
) {
    const EXTREMES: [usize; 4] = [0, usize::MAX / 2 + 1, usize::MAX - 127, usize::MAX];
    let changes = || (0..sizes.len()).flat_map(|size| EXTREMES.map(|value| (size, value)));
    for pair in changes().flat_map(|one| changes().map(move |other| [one, other])) {
        let mut args = good;
        for (size, value) in pair {
            *sizes[size](&mut args) = value;
        }
        let Outcome(status, _) = outcome(|message| call(&args, message));
        assert_ne!(status, HVD_INTERNAL, "{pair:?}");
    }
}

#[test]
fn no_size_causes_a_panic() {
    let memory = &mut Memory::default();
    let (npu, args, _) = attention(memory);
    let sizes: [fn(&mut Attention) -> &mut usize; _] = [
        |args| &mut args.queries.rows,
        |args| &mut args.queries.columns,
        |args| &mut args.keys.rows,
        |args| &mut args.keys.columns,
        |args| &mut args.mask.rows,
        |args| &mut args.output.rows,
    ];
    survives_extremes(args, &sizes, |args, message| unsafe {
        hvd_attention_needs(args, &mut Needs::default(), message)
    });
    survives_extremes(args, &sizes, |args, message| unsafe {
        hvd_attention(&npu, args, message)
    });

    let (npu, args, _) = gemm(memory, [HVD_F16; 2]);
    let sizes: [fn(&mut Gemm) -> &mut usize; _] = [
        |args| &mut args.input.rows,
        |args| &mut args.input.columns,
        |args| &mut args.output.rows,
        |args| &mut args.output.columns,
        |args| &mut args.weights.inputs,
        |args| &mut args.weights.outputs,
    ];
    survives_extremes(args, &sizes, |args, message| unsafe {
        hvd_gemm_needs(args, &mut Needs::default(), message)
    });
    survives_extremes(args, &sizes, |args, message| unsafe {
        hvd_gemm(&npu, args, message)
    });

    let (npu, tiles) = (memory.npu(HVD_VTCM_ENOUGH), memory.buffer(2048));
    let [matrix, output] = [(); 2].map(|()| memory.zeros(HVD_F16, 1, 32));
    let sizes: [fn(&mut Matrix) -> &mut usize; _] = [
        |matrix| &mut matrix.rows,
        |matrix| &mut matrix.columns,
        |matrix| &mut matrix.stride,
    ];
    survives_extremes(matrix, &sizes, |matrix, message| unsafe {
        hvd_to_tiles(&npu, matrix, &tiles, message)
    });
    survives_extremes(matrix, &sizes, |matrix, message| unsafe {
        hvd_from_tiles(&npu, &tiles, matrix, message)
    });
    survives_extremes(matrix, &sizes, |matrix, message| unsafe {
        let data = output.data;
        hvd_exp2(&npu, matrix, &Matrix { data, ..*matrix }, message)
    });
}

#[test]
fn a_pool_that_skips_work_is_reported() {
    type Pointer = *mut c_void;
    unsafe extern "C" fn lead_only(_: Pointer, phase: Pointer, _: usize, _: Job, lead: Lead) {
        unsafe { lead(phase) };
    }
    let memory = &mut Memory::default();
    let (mut npu, args, _) = attention(memory);
    npu.run_phase = Some(lead_only);
    attend(&npu, &args).fails(HVD_POOL, "run_phase");
}

#[test]
fn every_code_has_its_own_text() {
    let text = |status| unsafe { CStr::from_ptr(hvd_status_text(status)) };
    let texts: BTreeSet<_> = (-1..=HVD_REFUSED).map(text).collect();
    assert_eq!(texts.len(), HVD_REFUSED as usize + 2);
}

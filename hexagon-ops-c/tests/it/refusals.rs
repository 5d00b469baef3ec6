//! Bad arguments give a code, and a message that names them.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};

use heterovdiff_reference::Rng;
use hexagon_ops_c::*;

use crate::kernels::{attention, exact_weights, gemm};
use crate::{Memory, outcome, succeeds};

#[track_caller]
pub fn refuses(status: Status, named: &str, call: impl FnOnce(*mut Message) -> Status) {
    let (found, message) = outcome(call);
    assert!(
        found == status && message.contains(named),
        "{named}: {found}, {message:?} is not {status}"
    );
}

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
    call: impl Fn(&Npu, &T, *mut Message) -> Status,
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
        let check = |status, name, bad: (Npu, T)| {
            refuses(status, name, |message| call(&bad.0, &bad.1, message))
        };
        check(HVD_NULL, name, with(&|data, _| *data = null_mut()));
        if name == "vtcm" {
            check(HVD_TOO_SHORT, "VTCM", with(&|_, bytes| *bytes = 100));
        } else {
            check(HVD_TOO_SHORT, name, with(&|_, bytes| *bytes -= 1));
        }
        if aligned {
            check(
                HVD_MISALIGNED,
                name,
                with(&|data, _| *data = data.wrapping_byte_add(1)),
            );
        }
        for &(other, _, _, other_place) in places.iter().filter(|other| written && other.0 != name)
        {
            let mut bad = with(&|data, _| *data = shared.data);
            *other_place(&mut bad).0 = shared.data;
            check(HVD_OVERLAP, name, bad);
            check(HVD_OVERLAP, other, bad);
        }
    }
    good.0.size -= 1;
    refuses(HVD_STRUCT_SIZE, "npu", |message| {
        call(&good.0, &good.1, message)
    });
    good.0.size += 1;
    succeeds(|message| call(&good.0, &good.1, message));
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
    spoil((npu, args), &places, |npu, args, message| unsafe {
        hvd_attention(npu, args, message)
    });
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
    spoil((npu, args), &places, |npu, args, message| unsafe {
        hvd_gemm(npu, args, message)
    });
}

#[test]
fn every_buffer_of_the_other_kernels_is_checked() {
    macro_rules! check {
        ($npu:expr, $function:ident($from:ident = $source:expr, $to:ident = $result:expr)) => {{
            let places: [Place<(Npu, (_, _))>; 2] = [
                (stringify!($from), true, false, |all| first(&mut all.1.0)),
                (stringify!($to), true, true, |all| first(&mut all.1.1)),
            ];
            spoil(
                ($npu, ($source, $result)),
                &places,
                |npu, (from, to), message| unsafe { $function(npu, from, to, message) },
            );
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
    refuses(HVD_OVERLAP, "output", |message| unsafe {
        hvd_exp2(&npu, &input, &at(14), message)
    });
    succeeds(|message| unsafe { hvd_exp2(&npu, &input, &at(16), message) });
}

#[test]
fn null_and_misaligned_structs_are_refused() {
    let memory = &mut Memory::default();
    let (npu, args, _) = attention(memory);
    let odd = (&raw const args).wrapping_byte_add(1);
    refuses(HVD_NULL, "npu", |message| unsafe {
        hvd_attention(null(), &args, message)
    });
    refuses(HVD_NULL, "args", |message| unsafe {
        hvd_attention(&npu, null(), message)
    });
    refuses(HVD_MISALIGNED, "args", |message| unsafe {
        hvd_attention(&npu, odd, message)
    });
    refuses(HVD_NULL, "needs", |message| unsafe {
        hvd_attention_needs(&args, null_mut(), message)
    });
    refuses(HVD_NULL, "input", |message| unsafe {
        hvd_exp2(&npu, null(), null(), message)
    });
    refuses(HVD_NULL, "values", |message| unsafe {
        hvd_quantise(null(), null(), message)
    });
    assert_eq!(unsafe { hvd_gemm(null(), null(), null_mut()) }, HVD_NULL);
}

#[test]
fn a_longer_struct_is_accepted_while_its_new_fields_are_zero() {
    #[repr(C)]
    struct Later(Attention, usize);
    let memory = &mut Memory::default();
    let (npu, mut args, _) = attention(memory);
    args.size = size_of::<Later>();
    let call =
        |later: Later, message| unsafe { hvd_attention(&npu, (&raw const later).cast(), message) };
    succeeds(|message| call(Later(args, 0), message));
    refuses(HVD_STRUCT_SIZE, "args", |message| {
        call(Later(args, 1), message)
    });
}

#[test]
fn bad_sizes_and_values_are_named() {
    let memory = &mut Memory::default();
    let (npu, good, _) = attention(memory);
    type Change = fn(&mut Attention);
    let faults: [(Status, &str, Change); _] = [
        (HVD_STRUCT_SIZE, "args", |args| args.size = 0),
        (HVD_INVALID, "head_dim", |args| args.head_dim = 0),
        (HVD_INVALID, "head size", |args| args.head_dim = 16),
        (HVD_INVALID, "flags", |args| args.flags = 2),
        (HVD_INVALID, "scale", |args| args.scale = -1.0),
        (HVD_INVALID, "keys", |args| args.keys.element = HVD_F32),
        (HVD_INVALID, "stride", |args| args.keys.stride = 5),
        (HVD_INVALID, "value", |args| args.values.rows -= 1),
        (HVD_TOO_SHORT, "output", |args| {
            args.output.stride = usize::MAX
        }),
        (HVD_TOO_SHORT, "queries", |args| {
            args.queries.rows = usize::MAX
        }),
        (HVD_NOT_FINITE, "attention", |args| unsafe {
            args.mask.data.cast::<u16>().write(0x7E00)
        }),
    ];
    for (status, named, change) in faults {
        let mut args = good;
        change(&mut args);
        refuses(status, named, |message| unsafe {
            hvd_attention(&npu, &args, message)
        });
    }
    let (npu, args, _) = gemm(memory, [HVD_F32; 2]);
    unsafe { args.input.data.cast::<f32>().write(1e6) };
    refuses(HVD_OVERFLOW, "FP16", |message| unsafe {
        hvd_gemm(&npu, &args, message)
    });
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
        let (status, _) = outcome(|message| call(&args, message));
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
    unsafe extern "C" fn lead_only(
        _: *mut c_void,
        phase: *mut c_void,
        _: usize,
        _: Job,
        lead: Lead,
    ) {
        unsafe { lead(phase) };
    }
    let memory = &mut Memory::default();
    let (mut npu, args, _) = attention(memory);
    npu.run_phase = Some(lead_only);
    refuses(HVD_POOL, "run_phase", |message| unsafe {
        hvd_attention(&npu, &args, message)
    });
}

#[test]
fn every_code_has_its_own_text() {
    let text = |status| unsafe { CStr::from_ptr(hvd_status_text(status)) };
    let texts: BTreeSet<_> = (-1..=HVD_REFUSED).map(text).collect();
    assert_eq!(texts.len(), HVD_REFUSED as usize + 2);
}

//! A planted fault for each rule of integer HMX.

#![allow(unsafe_code)]

use bytemuck::{cast_ref, cast_slice};
use hvx_hmx_sys::{
    Bias, Convert, Descriptor, Dma, Hmx, NarrowTile, Tile, Transfer, Vector, WideTile, hvx, raw,
};

use crate::assert_refused;
use crate::integer::with_biases;

type Use = fn(&mut Hmx, &mut [Tile]);

const LAST: Convert = Convert::Plane {
    set: 0,
    keep: false,
};

fn narrow(hmx: &mut Hmx, tiles: &mut [Tile]) {
    hmx.accumulate_integers(&tiles[1..2], &cast_slice::<_, NarrowTile>(tiles)[4..5]);
}

fn wide(hmx: &mut Hmx, tiles: &mut [Tile]) {
    hmx.accumulate_integers(&tiles[1..2], cast_slice::<_, WideTile>(&tiles[2..3]));
}

fn store(hmx: &mut Hmx, tiles: &mut [Tile]) {
    hmx.store_integers(LAST, &mut tiles[0]);
}

fn floats(hmx: &mut Hmx, tiles: &mut [Tile]) {
    hmx.accumulate(&tiles[1..2], &tiles[2..3]);
}

fn run(uses: &[Use]) {
    with_biases(&[Bias::integer(24)], |hmx, tiles| {
        uses.iter().for_each(|one| one(hmx, tiles));
    });
}

#[test]
fn sums_take_turns() {
    let clear: Use = |hmx, _| hmx.clear();
    let store_floats: Use = |hmx, tiles| hmx.store(&mut tiles[0]);
    run(&[
        wide,
        wide,
        store,
        store,
        narrow,
        store,
        clear,
        floats,
        store_floats,
        narrow,
        store,
    ]);
    let cases: [(_, &[Use]); 8] = [
        ("without a sum", &[store]),
        ("without a sum", &[narrow, store, store]),
        ("not all stored", &[wide, store, wide]),
        ("not all stored", &[narrow, clear]),
        ("not all stored", &[floats, narrow]),
        ("mixes narrow and wide", &[wide, narrow]),
        ("without a clear", &[narrow, store, floats]),
        ("without a clear", &[narrow, store_floats]),
    ];
    for (reason, uses) in cases {
        assert_refused(reason, || run(uses));
    }
}

#[test]
fn misuse_is_refused() {
    // SAFETY: it has no operands.
    assert_refused("without its lock", || unsafe { raw::hmx_clear_integers() });
    let refused = |reason, work: Use| assert_refused(reason, || run(&[narrow, work]));
    refused("outside VTCM", |hmx, tiles| {
        hmx.accumulate_integers(&tiles[..1], &[NarrowTile::default()])
    });
    refused("outside VTCM", |hmx, _| {
        hmx.store_integers(LAST, &mut Tile::default())
    });
    refused("outside VTCM", |hmx, _| {
        hmx.integer_bias(3, &Bias::IDENTITY)
    });
    refused("four bias sets", |hmx, _| {
        hmx.integer_bias(4, &Bias::IDENTITY)
    });
    refused("before a bias was loaded", |hmx, tiles| {
        hmx.store_integers(
            Convert::Plane {
                set: 1,
                keep: false,
            },
            &mut tiles[0],
        )
    });
    refused("has a shape", |hmx, tiles| {
        tiles[3].0[0] = Vector::splat_w(1 << 17);
        hmx.integer_bias(0, &cast_ref::<_, [Bias; 8]>(&tiles[3])[0]);
        store(hmx, tiles);
    });
    refused("before it was waited for", |hmx, tiles| {
        hmx.store_integers(Convert::WrappedHalfwords { keep: false }, &mut tiles[0]);
        let _ = hvx::v_vnot_v(tiles[0].0[7]);
    });
}

#[test]
fn raw_operands_are_checked() {
    for (reason, byte, depth, weight_bytes) in [
        ("misaligned", 64, 1, 1024),
        ("crosses a 1 MiB line", (1 << 20) - 1024, 2, 2048),
        ("at most 32 tiles", 0, 33, 33 * 1024),
        ("not equal, whole tiles", 0, 2, 4096),
    ] {
        assert_refused(reason, || {
            with_biases(&[], |_, vtcm| {
                let (a, w) = (vtcm.as_ptr(), vtcm.as_ptr().wrapping_byte_add(byte).cast());
                // SAFETY: both ranges lie in `vtcm`.
                unsafe { raw::hmx_multiply_narrow(a, depth * 2048 - 1, w, weight_bytes - 1) }
            })
        });
    }
    // SAFETY: it writes no memory.
    let feedback: Use = |_, _| unsafe { raw::hmx_convert_bytes(4) };
    assert_refused("options that are not modelled", || run(&[narrow, feedback]));
    // A V79 then stores only half the rows.
    // SAFETY: the tile is in VTCM.
    let half: Use = |_, tiles| unsafe {
        raw::hmx_convert_bytes(0x8002);
        raw::hmx_store(tiles.as_mut_ptr(), 0x700);
    };
    assert_refused("mask that is not modelled", || run(&[narrow, half]));
}

#[test]
fn integers_and_dma_may_not_race() {
    let nothing: Use = |_, _| ();
    let cases: [(_, Use, Use); 3] = [
        ("HMX touches a DMA result", nothing, narrow),
        ("DMA is still reading", nothing, store),
        ("DMA touches an HMX result", store, nothing),
    ];
    for (reason, before, during) in cases {
        assert_refused(reason, || {
            with_biases(&[Bias::integer(24)], |hmx, tiles| {
                let mut descriptors = [Descriptor::EMPTY];
                let mut dma = Dma::new(&mut descriptors, 0..0);
                narrow(hmx, tiles);
                before(hmx, tiles);
                let first = tiles.as_mut_ptr().cast::<u8>();
                // SAFETY: the tiles outlive `dma`, and the model stops the race before it happens.
                unsafe { dma.start(Transfer::contiguous(first, first.add(4096), 1024)) };
                during(hmx, tiles);
            })
        });
    }
}

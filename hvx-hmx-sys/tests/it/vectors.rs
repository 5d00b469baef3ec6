//! Qualcomm's known answer for integer HMX, from the folder that `HETEROVDIFF_HMX_VECTORS` names.

#![allow(unsafe_code)]

use std::path::PathBuf;

use hvx_hmx_sys::model::{Completion, Settings, Vtcm};
use hvx_hmx_sys::raw;
use serde_json::Value;

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn number(value: &Value) -> u32 {
    value.as_u64().unwrap().try_into().unwrap()
}

/// Its offset in VTCM, and its bytes.
fn region(value: &Value) -> (usize, Vec<u8>) {
    let hex = value["hex"].as_str().unwrap();
    let byte = |at| u8::from_str_radix(&hex[2 * at..][..2], 16).unwrap();
    let bytes = (0..hex.len() / 2).map(byte).collect();
    (number(&value["offset"]) as usize, bytes)
}

fn issue(packet: &[Value], vtcm: &mut [u8]) {
    let start = vtcm.as_mut_ptr();
    let rs = |at: usize| start.wrapping_add(number(&packet[at]["Rs"]) as usize);
    let rt = |at: usize| number(&packet[at]["Rt"]);
    let mnemonics = Vec::from_iter(packet.iter().map(|one| one["mnemonic"].as_str().unwrap()));
    // SAFETY: the model refuses an operand outside VTCM.
    unsafe {
        match mnemonics[..] {
            ["mxclracc"] => raw::hmx_clear_integers(),
            ["bias = mxmem2(Rs)"] => raw::hmx_bias(rs(0).cast()),
            ["activation.ub = mxmem(Rs,Rt):cm", "weight.b = mxmem(Rs,Rt)"] => {
                raw::hmx_multiply_cm(rs(0).cast(), rt(0), rs(1).cast(), rt(1));
            }
            ["mxmem(Rs,Rt):after:cm:sat.ub = acc"] => raw::hmx_store_bytes_cm(rs(0).cast(), rt(0)),
            _ => panic!("{mnemonics:?} is not modelled"),
        }
    }
}

#[test]
#[ignore = "its file is not ours; .ci/run runs it"]
fn qualcomm_s_integer_case_is_reproduced() {
    let folder = std::env::var_os("HETEROVDIFF_HMX_VECTORS").expect("HETEROVDIFF_HMX_VECTORS");
    let file = std::fs::read(PathBuf::from(folder).join("u8-i8-cm-sat-ub.json")).unwrap();
    let case: Value = serde_json::from_slice(&file).unwrap();
    let mut vtcm = Vtcm::new(8192);
    let mut vtcm = vtcm.lock();
    // A product of more inputs than the case has would then give other bytes.
    vtcm.fill(0x7F);
    for (offset, bytes) in list(&case["memory"]).iter().map(region) {
        vtcm[offset..][..bytes.len()].copy_from_slice(&bytes);
    }
    let mut settings = Settings::DEFAULT;
    settings.completion = Completion::Immediate;
    for packet in list(&case["packets"]) {
        settings.apply(|| issue(list(packet), &mut vtcm));
    }
    let (offset, expected) = region(&case["expected"]);
    assert_eq!(vtcm[offset..][..2048], expected);
}

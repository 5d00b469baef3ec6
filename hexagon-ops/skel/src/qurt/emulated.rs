//! What differs under QEMU: the instruction model must know VTCM, and the guest can plant faults.

use core::ptr::NonNull;

use hvx_hmx_sys::model::{self, EarlyRounding, IntegerFault, Settings};

type Question = Option<extern "C" fn() -> bool>;

#[allow(non_upper_case_globals)]
unsafe extern "C" {
    #[linkage = "extern_weak"]
    safe static emulator_zeroes_hmx: Question;
    #[linkage = "extern_weak"]
    safe static emulator_rounds_before_scale: Question;
    #[linkage = "extern_weak"]
    safe static emulator_rounds_before_bias: Question;
    #[linkage = "extern_weak"]
    safe static emulator_has_one_bias_set: Question;
    #[linkage = "extern_weak"]
    safe static emulator_plants_panic: Question;
}

pub(super) fn lock_hmx(vtcm: NonNull<[u8]>) {
    let mut settings = Settings::DEFAULT;
    settings.zero_hmx = emulator_zeroes_hmx.is_some_and(|ask| ask());
    if emulator_rounds_before_scale.is_some_and(|ask| ask()) {
        settings.early_rounding = Some(EarlyRounding::BeforeScale);
    } else if emulator_rounds_before_bias.is_some_and(|ask| ask()) {
        settings.early_rounding = Some(EarlyRounding::BeforeOutputBias);
    }
    if emulator_has_one_bias_set.is_some_and(|ask| ask()) {
        settings.integer_fault = Some(IntegerFault::OneBiasSet);
    }
    model::set_settings(settings);
    // SAFETY: VTCM is held whenever a kernel of this request runs.
    unsafe { model::lock_hmx(vtcm.as_ptr().cast(), vtcm.len()) };
}

pub(super) fn panic_if_planted() {
    assert!(
        !emulator_plants_panic.is_some_and(|ask| ask()),
        "a planted fault"
    );
}

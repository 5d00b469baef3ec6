//! Choosing HMX's arithmetic. The library keeps no state, so the caller keeps the proof that its chip
//! has passed the integer known answer.

use heterovdiff_layout::program::Precision;

use crate::buffers::Loans;
use crate::npu::ExtendedNpu;
use crate::status::{Failure, Message, Status, report};

/// FP16 everywhere.
pub const HVD_PRECISION_F16: u32 = 1;
/// 16-bit integer activations where they are faster, within the bounds of FP16.
pub const HVD_PRECISION_INT16: u32 = 2;
/// 8-bit activations and integer scores, within the GPU's bounds.
pub const HVD_PRECISION_INT8: u32 = 3;

/// Added to a checked precision's code, so that nobody writes one by mistake.
const CHECKED: u32 = u32::from_be_bytes(*b"HMX\0");

/// The `HVD_PRECISION_` constant.
#[doc(hidden)]
#[must_use]
pub fn precision_code(precision: Precision) -> u32 {
    HVD_PRECISION_F16 + precision as u32
}

/// What the constant in the argument `name` stands for.
#[doc(hidden)]
pub fn precision_of(name: &'static str, code: u32) -> Result<Precision, Failure> {
    let mut all = Precision::ALL.iter().copied();
    let found = all.find(|&one| precision_code(one) == code);
    found.ok_or(Failure::Invalid(name, "must be an HVD_PRECISION_ constant"))
}

fn checked(precision: Precision) -> usize {
    match precision {
        Precision::F16 => 0,
        _ => (CHECKED + precision_code(precision)) as usize,
    }
}

pub(crate) fn of_checked(word: usize) -> Result<Precision, Failure> {
    let found = Precision::ALL.iter().find(|&&one| checked(one) == word);
    let rule = "must be zero, or come from hvd_set_precision";
    (found.copied()).ok_or(Failure::Invalid("npu.checked_precision", rule))
}

/// Makes the calls that take `npu` run at `precision`, an `HVD_PRECISION_` constant. Call it once, on
/// the thread that holds the HMX lock. For integers it first runs their known answer, in VTCM. A chip
/// that fails gives `HVD_UNAVAILABLE`, and `npu` is then set to FP16.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_set_precision(
    npu: *mut ExtendedNpu,
    precision: u32,
    message: *mut Message,
) -> Status {
    let work = || {
        // SAFETY: the crate's contract.
        let (loans, asked) = (
            unsafe { Loans::new() },
            precision_of("precision", precision)?,
        );
        if loans.fixed("npu", npu.cast::<usize>())? < size_of::<ExtendedNpu>() {
            return Err(Failure::StructSize("npu"));
        }
        // SAFETY: the struct is whole and aligned, and the caller lends it.
        let set = |precision| unsafe { (*npu).checked_precision = checked(precision) };
        set(Precision::F16);
        loans.with_npu(npu.cast(), |_, kernels| {
            let granted = kernels.check_precision(asked)?.get();
            set(granted);
            (granted == asked).then_some(()).ok_or(Failure::NoIntegers)
        })
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, work) }
}

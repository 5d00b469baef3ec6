//! A device's self-test.

use std::ffi::{CString, c_char, c_void};

use heterovdiff_device::{self as device, SelfTestOptions};
use hexagon_ops_c::{Growing, HVD_ENGINE, Message, Status};
use static_assertions::assert_eq_size;

use crate::Device;
use crate::edge::{Call, Fault, export, invalid};

/// One small program on seeded data, against FP64. The library fills it in.
#[repr(C)]
pub struct Check {
    /// The bytes of this struct in the library's version.
    pub size: usize,
    /// The operation and its form.
    pub name: *const c_char,
    /// The figures in words, or what went wrong.
    pub detail: *const c_char,
    /// The error of the result that came closest to its bound, or NaN if there was none to measure.
    pub error: f64,
    /// That result's bound, or NaN.
    pub bound: f64,
    /// Non-zero if the device did all that it should, and nothing else.
    pub passed: i32,
}

/// Which checks to run, and who hears of them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SelfTest {
    /// `sizeof(hvd_self_test_options)`.
    pub size: usize,
    /// Null for all, or a part of the names of those to run.
    pub only: *const c_char,
    /// Null, or given each check as it ends, on the calling thread. The check and its texts are valid
    /// until it returns.
    pub on_check: Option<unsafe extern "C" fn(user: *mut c_void, check: *const Check)>,
    /// Passed to `on_check`.
    pub user: *mut c_void,
}

assert_eq_size!(SelfTest, [usize; 4]);

impl Growing for SelfTest {}

impl SelfTest {
    fn tell(&self, check: &device::Check) {
        let Some(on_check) = self.on_check else {
            return;
        };
        let [name, detail] =
            [&check.name, &check.detail].map(|text| CString::new(&text[..]).unwrap_or_default());
        let check = Check {
            size: size_of::<Check>(),
            name: name.as_ptr(),
            detail: detail.as_ptr(),
            error: check.error.unwrap_or(f64::NAN),
            bound: check.bound.unwrap_or(f64::NAN),
            passed: check.passed.into(),
        };
        // SAFETY: the callback takes its own `user`, and the check outlives it.
        unsafe { on_check(self.user, &check) }
    }
}

/// Runs every operation in every form, and holds each to its documented bound. `options` may be null.
///
/// Gives `HVD_ENGINE` if any check fails, and the message names the first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_self_test(
    device: *const Device,
    options: *const SelfTest,
    message: *mut Message,
) -> Status {
    let work = |call: Call| {
        let device = call.handle("device", device)?.device.clone();
        let given = (!options.is_null()).then(|| call.loans().growing("options", options));
        let (given, mut options) = (given.transpose()?, SelfTestOptions::default());
        let only = given.and_then(|given| call.text(given.only));
        options.only.extend(only);
        let mut tell = |check: &_| given.iter().for_each(|given| given.tell(check));
        let report = device.self_test_with(&options, &mut tell);
        let (failed, all) = (report.failures().count(), report.checks.len());
        match report.failures().next() {
            Some(first) => Err(Fault(
                HVD_ENGINE,
                format!("{failed} of {all} checks failed; {first}"),
            )),
            None if all == 0 => Err(invalid("`only` is a part of no check's name")),
            None => Ok(()),
        }
    };
    // SAFETY: the crate's contract.
    unsafe { export(message, work) }
}

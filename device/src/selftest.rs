//! Holds a device to FP64, on every operation and form.

use std::fmt;

use heterovdiff_reference::program::{self as reference, Case, Fault, Measured};

use crate::program::{Precision, Program};
use crate::{Backend, Buffer, Device, Engine, Prepared, Result};

/// What [`Device::self_test_with`] runs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SelfTestOptions {
    /// If there are any, only the checks whose names contain one of these.
    pub only: Vec<String>,
    /// Keys of the five hardest attention checks, clamped to 2..=2^17. The default is
    /// 20,280 on the GPU and on a real NPU, and otherwise 700.
    pub keys: Option<usize>,
}

/// What a self-test found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SelfTest {
    /// In the order in which they ran.
    pub checks: Vec<Check>,
}

impl SelfTest {
    /// Whether there were checks, and all passed.
    #[must_use]
    pub fn passed(&self) -> bool {
        !self.checks.is_empty() && self.failures().next().is_none()
    }

    /// The checks that failed.
    pub fn failures(&self) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(|check| !check.passed)
    }
}

/// One small program on seeded data, against FP64.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// The operation and its form.
    pub name: String,
    /// Whether the device did all that it should, and nothing else.
    pub passed: bool,
    /// The error of the result that came closest to its bound. `None` if the run had to be refused,
    /// or went wrong in another way.
    pub error: Option<f64>,
    /// That result's bound.
    pub bound: Option<f64>,
    /// The figures in words, or what went wrong.
    pub detail: String,
}

impl Check {
    fn new(name: &str, outcome: Result<Measured, Fault>) -> Self {
        let (passed, detail) = match &outcome {
            Ok(measured) => (measured.holds(), measured.to_string()),
            Err(fault) => (false, fault.to_string()),
        };
        let measured = outcome.ok().filter(|measured| !measured.is_refusal());
        Self {
            name: name.into(),
            passed,
            error: measured.map(|measured| measured.error),
            bound: measured.map(|measured| measured.bound),
            detail,
        }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.detail)
    }
}

impl Device {
    /// Runs every operation in every form, and holds each to its documented bound. It also checks
    /// that no other byte changes, and that NaN and overflow are refused.
    ///
    /// ```
    /// # #[cfg(feature = "cpu")] {
    /// use heterovdiff_device::{Backend, Device};
    ///
    /// let report = Device::open(Backend::Cpu)?.self_test();
    /// report.failures().for_each(|check| eprintln!("{check}"));
    /// assert!(report.passed());
    /// # }
    /// # Ok::<(), heterovdiff_device::Error>(())
    /// ```
    #[must_use]
    pub fn self_test(&self) -> SelfTest {
        self.self_test_with(&SelfTestOptions::default(), &mut |_| {})
    }

    /// [`self_test`](Self::self_test), with options. `progress` is given each check as it ends.
    pub fn self_test_with(
        &self,
        options: &SelfTestOptions,
        progress: &mut dyn FnMut(&Check),
    ) -> SelfTest {
        let keys = options.keys.unwrap_or(match self.backend() {
            Backend::FastRpc | Backend::Gpu => reference::MANY_KEYS,
            _ => reference::FEW_KEYS,
        });
        let only = &options.only;
        let is_wanted = |name: &str| only.is_empty() || only.iter().any(|part| name.contains(part));
        let cases = reference::conformance_where(keys.clamp(2, 1 << 17), is_wanted);
        let checks = cases.map(|case| self.check(&case));
        SelfTest {
            checks: checks.inspect(|check| progress(check)).collect(),
        }
    }

    /// Runs any case as the self-test does.
    #[doc(hidden)]
    #[must_use]
    pub fn check(&self, case: &Case) -> Check {
        let engine = match self.backend().engine() {
            Engine::Npu if self.npu_precision() == Some(Precision::Int8) => {
                reference::Engine::NpuInt8
            }
            Engine::Npu => reference::Engine::Npu,
            Engine::Gpu => reference::Engine::Gpu,
            Engine::Cpu => reference::Engine::Cpu,
        };
        let mut runner = Runner {
            device: self,
            buffers: Vec::new(),
            prepared: None,
        };
        let outcome = case.measure(engine, |program, slots, lengths| {
            runner.run(program, slots, lengths)
        });
        Check::new(case.name(), outcome)
    }
}

/// Keeps buffers and the prepared program from one run of a case to the next, as an app would.
struct Runner<'a> {
    device: &'a Device,
    buffers: Vec<Buffer>,
    prepared: Option<Prepared>,
}

impl Runner<'_> {
    fn run(
        &mut self,
        program: Program<'_>,
        slots: &mut [&mut [u8]],
        lengths: &[usize],
    ) -> Result<()> {
        for bytes in &slots[self.buffers.len()..] {
            self.buffers.push(self.device.allocate(bytes.len())?);
        }
        for (buffer, bytes) in self.buffers.iter().zip(&*slots) {
            // Weights and caches are left alone, so that a device's own copy of them is tested too.
            if *buffer.read()? != **bytes {
                buffer.write()?.copy_from_slice(bytes);
            }
        }
        let prepared = match &mut self.prepared {
            Some(known) if known.program().as_bytes() == program.as_bytes() => known,
            other => other.insert(self.device.prepare(program)?),
        };
        prepared.run(&self.buffers.iter().collect::<Vec<_>>(), lengths)?;
        for (buffer, bytes) in self.buffers.iter().zip(slots) {
            bytes.copy_from_slice(&buffer.read()?);
        }
        Ok(())
    }
}

//! Which precision a handle's requests run at: the one asked for, or FP16 on a chip whose integer
//! HMX is not what the kernels expect.

use std::sync::{Mutex, MutexGuard, OnceLock};

use heterovdiff_layout::message::Request;
use hvx_hmx_sys::check;

use super::Npu;
use super::link::{failed, lock};
use crate::memory::Arena;
use crate::program::Precision;
use crate::{Error, Result};

/// What all of a session's handles share.
pub(super) struct Shared {
    /// Whether the chip passed the integer known answer, once a handle has asked for integers.
    has_integers: OnceLock<bool>,
    /// What the DSP is set to.
    current: Mutex<Precision>,
}

impl Default for Shared {
    fn default() -> Self {
        Self {
            has_integers: OnceLock::new(),
            current: Mutex::new(Precision::F16),
        }
    }
}

impl Npu {
    /// Another handle to this session. The first to ask for integers runs their known answer, so a
    /// session that keeps to FP16 issues no integer HMX instruction.
    pub fn with_precision(&self, precision: Precision) -> Result<Self> {
        let (npu, known) = (
            Self(self.0.clone(), precision),
            &self.0.precisions.has_integers,
        );
        if precision != Precision::F16 && known.get().is_none() {
            let passes = self.passes_integer_known_answer()?;
            known.get_or_init(|| passes);
            // So that the first run is one round trip, like the rest.
            drop(npu.take_turn()?);
        }
        Ok(npu)
    }

    /// The precision that this handle's requests really run at.
    #[must_use]
    pub fn precision(&self) -> Precision {
        match self.0.precisions.has_integers.get() {
            Some(true) => self.1,
            _ => Precision::F16,
        }
    }

    /// What to tell the user, if that is not the precision that was asked for.
    #[must_use]
    pub fn precision_note(&self) -> Option<String> {
        (self.precision() != self.1).then(|| {
            let asked = self.1;
            format!("this chip fails the integer known answer; the NPU runs in f16, not {asked}")
        })
    }

    /// Takes the session for one request that runs kernels, and sets the DSP to this precision.
    pub(super) fn take_turn(&self) -> Result<MutexGuard<'_, Arena>> {
        let turn = lock(&self.0.exclusive);
        let (mut current, wanted) = (lock(&self.0.precisions.current), self.precision());
        if *current != wanted {
            self.0.link.call(&Request::Precision(wanted))?;
            *current = wanted;
        }
        Ok(turn)
    }

    fn passes_integer_known_answer(&self) -> Result<bool> {
        let behaviours = (check::instructions().count()..).zip(check::BEHAVIOURS);
        for (index, _) in behaviours.filter(|(_, one)| one.is_integer()) {
            if self.probe(index, 1).map_err(advise)?.mismatches > 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A chip may also die of an integer instruction, and take the session with it.
fn advise(error: Error) -> Error {
    match error {
        Error::Engine { message, .. } => failed(format!(
            "{message}; that was the integer known answer, which the precision f16 does without"
        )),
        other => other,
    }
}

//! Where a choice of sampling may not do what a user of other tools expects. Each text is one line.

use super::choice::DEFAULT_SHIFT;
use crate::{Model, Sampling};

impl Model {
    /// If the model's folder asks for other sampling than `sampling` comes to by default.
    #[doc(hidden)]
    #[must_use]
    pub fn scheduler_note(&self, sampling: &Sampling) -> Option<String> {
        let declared = &self.declared;
        if !sampling.sampler.unwrap_or(self.own_sampler()).is_euler() {
            return None;
        }
        if let Some(name) =
            (declared.other_scheduler.as_ref()).filter(|_| sampling.sampler.is_none())
        {
            let way = match declared.follower {
                Some(sampler) => format!("--sampler {sampler} follows the folder"),
                None => "no --sampler is quite the same".into(),
            };
            return Some(format!(
                "the sampler is Euler's, but the model's folder asks for {name}; {way}"
            ));
        }
        let shift = (declared.euler_shift).filter(|_| self.has_default_shift(sampling))?;
        Some(format!(
            "the shift is {DEFAULT_SHIFT}, but the model's folder asks for {shift}; --shift {shift} \
             follows the folder"
        ))
    }

    /// For the parts of `sampling` that have no effect, or another than they seem to.
    #[doc(hidden)]
    #[must_use]
    pub fn sampling_warnings(&self, sampling: &Sampling) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.sparsity_warning(self.chosen_sparsity(sampling)));
        if let (Some(own), Some(_)) = (self.distilled_sigmas_for(sampling), sampling.shift) {
            warnings.push(format!(
                "the model was distilled for its own {} steps, which no shift applies to; --sigmas \
                 chooses others",
                own.len()
            ));
        }
        let has_steps = sampling.steps.is_some() || sampling.sigmas.is_some();
        if self.config.gated && !self.has_own_schedule() && has_steps && sampling.sampler.is_none()
        {
            warnings.push(
                "the sampler is Euler's, but the model has FastWan's gates; FastWan wants --sampler \
                 renoise --sigmas 1,0.757,0.522"
                    .into(),
            );
        }
        if self.has_default_shift(sampling) && self.stores_its_own_spacing() {
            warnings.push(
                "--steps has the default shift, not the spacing that the artifact was converted \
                 with; give --shift too, or leave --steps out"
                    .into(),
            );
        }
        if let Some(weight) = sampling.guidance.filter(|&g| g > 0.0 && g < 1.0) {
            warnings.push(format!(
                "--guidance {weight} weakens the prompt, where Diffusers would take it for none; 0 \
                 or 1 turns it off"
            ));
        }
        warnings
    }

    fn has_default_shift(&self, sampling: &Sampling) -> bool {
        let is_own =
            self.distilled_sigmas_for(sampling).is_some() || self.asks_for_stored_steps(sampling);
        sampling.steps.is_some() && sampling.shift.is_none() && !is_own
    }

    /// Whether `convert` was given a shift or sigmas that a count of steps does not come to.
    fn stores_its_own_spacing(&self) -> bool {
        let Some(stored) = self.stored_schedule() else {
            return false;
        };
        let count = Sampling {
            steps: Some(stored.steps.len()),
            ..Sampling::default()
        };
        let plain = self
            .chosen_sigmas(&count, stored.sampler)
            .unwrap_or_default();
        let mut pairs = plain.iter().zip(&stored.steps);
        pairs.any(|(plain, step)| (plain - step.sigma).abs() > 1e-4)
    }
}

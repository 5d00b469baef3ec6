//! UniPC (arXiv:2302.04867) as Wan runs it: second order, on estimates of the clean latent, with
//! `B(h) = e^h - 1`.
//!
//! In terms of `lambda = ln((1 - sigma) / sigma)`, a move from noise level `s` to `t` is exactly
//!
//! ```text
//! x_t = (t / s) x_s + (1 - t / s) mean
//! ```
//!
//! where `mean` is a weighted mean of the clean estimates along the way. Euler takes the estimate
//! at `s` for it. UniPC's *predictor* extrapolates from the estimate before that. Once the model has
//! run at `t`, its *corrector* makes the same move again with that estimate too, at no further pass.

use crate::Step;

/// The last corrected latent, and the last two clean estimates.
pub(super) const REMEMBERED_LATENTS: usize = 3;

pub(super) fn start(latent: &[f32], remembered: &mut [f32]) {
    let (corrected, estimates) = remembered.split_at_mut(latent.len());
    corrected.copy_from_slice(latent);
    estimates.fill(0.0);
}

/// Turns the clean estimate of step `index`, in `latent`, into the next step's input.
pub(super) fn advance(steps: &[Step], index: usize, latent: &mut [f32], remembered: &mut [f32]) {
    let (corrector, predictor) = (Move::corrector(steps, index), Move::predictor(steps, index));
    let (corrected, estimates) = remembered.split_at_mut(latent.len());
    let (last, earlier) = estimates.split_at_mut(latent.len());
    let remembered = corrected.iter_mut().zip(last).zip(earlier);
    for (value, ((corrected, last), earlier)) in latent.iter_mut().zip(remembered) {
        *corrected = corrector.apply(*corrected, [*earlier, *last, *value]);
        (*earlier, *last) = (*last, *value);
        *value = predictor.apply(*corrected, [*earlier, *last, 0.0]);
    }
}

/// A move from one step's noise level to the next one's.
struct Move {
    /// `t / s`.
    kept: f64,
    /// In the mean, the weights of the estimates before `s` and at `t`. That at `s` has the rest.
    before: f64,
    after: f64,
}

impl Move {
    /// From step `index`.
    fn predictor(steps: &[Step], index: usize) -> Self {
        let span = Span::from(steps, index);
        Self {
            kept: span.kept,
            before: span.before.map_or(0.0, |place| 0.5 / place),
            after: 0.0,
        }
    }

    /// To step `index`. The first has nothing to correct.
    fn corrector(steps: &[Step], index: usize) -> Self {
        let span = index.checked_sub(1).map(|from| Span::from(steps, from));
        let (before, after) = match span {
            None => (0.0, 0.0),
            Some(Span { before: None, .. }) => (0.0, 0.5),
            Some(Span {
                before: Some(place),
                length: h,
                ..
            }) => {
                // The weights that are exact for an estimate that is quadratic in lambda, from the
                // first two moments of the mean's weighting, which grows as e^lambda.
                let first = -1.0 / (-h).exp_m1() - 1.0 / h;
                let second = -1.0 / (-h).exp_m1() - 2.0 * first / h;
                let slope = (first - second) / (1.0 - place);
                (slope / place, first - slope)
            }
        };
        Self {
            kept: span.map_or(1.0, |span| span.kept),
            before,
            after,
        }
    }

    /// `estimates` are those before `s`, at `s` and at `t`.
    fn apply(&self, latent: f32, estimates: [f32; 3]) -> f32 {
        let [before, at, after] = estimates.map(f64::from);
        let mean = at + self.before * (before - at) + self.after * (after - at);
        (self.kept * f64::from(latent) + (1.0 - self.kept) * mean) as f32
    }
}

/// The stretch from one step to the next.
#[derive(Clone, Copy)]
struct Span {
    kept: f64,
    /// In lambda.
    length: f64,
    /// Where the step before lies, if there is one, with the stretch from 0 to 1.
    before: Option<f64>,
}

impl Span {
    fn from(steps: &[Step], index: usize) -> Self {
        let sigma = |index: usize| f64::from(steps[index].sigma);
        let lambda = |index| (1.0 / sigma(index) - 1.0).ln();
        let length = lambda(index + 1) - lambda(index);
        Self {
            kept: sigma(index + 1) / sigma(index),
            length,
            before: (index > 0).then(|| (lambda(index - 1) - lambda(index)) / length),
        }
    }
}

//! `ROPE`. The host makes a table of cosines and sines, which all layers share.

use std::f32::consts::TAU;

use heterovdiff_device::program::{Op, Pairing, Rope, Shape, Tensor};

use super::Lowering;
use super::operand::{CHANNELS, Operand, TOKENS};
use crate::ffi::{Node, RopeForm, Rotation};
use crate::{Result, require};

/// The tables among a program's constants.
pub type Tables<'g> = Vec<(Angles<'g>, Tensor)>;

/// All that decides a table.
#[derive(Clone, Copy, PartialEq)]
pub struct Angles<'g> {
    rotation: Rotation,
    positions: Node<'g>,
    /// What each pair's frequency is divided by.
    divisors: Option<Node<'g>>,
}

impl<'g> Lowering<'g, '_> {
    pub(super) fn rope(&mut self, node: Node<'g>, rotation: &Rotation) -> Result<()> {
        let ([input, positions], divisors) = (node.sources()?, node.source(2));
        let (input, output) = (Operand::of(input)?, Operand::of(node)?);
        let (turning, width) = (rotation.channels, input.sizes[CHANNELS]);
        require((1..=width).contains(&turning) && divisors.is_none_or(Node::is_contiguous))?;
        let angles = Angles {
            rotation: *rotation,
            positions,
            divisors,
        };
        let table = self.table(angles, input.sizes[TOKENS])?;
        let pairing = match rotation.form {
            RopeForm::Adjacent => Pairing::Adjacent,
            _ => Pairing::SplitHalf,
        };
        let rope = Rope::new(
            self.pending.read(input.slice(CHANNELS, 0..turning))?,
            table,
            pairing,
        );
        if turning == width {
            return self.emit(rope, output);
        }
        self.pending
            .store(rope.into(), output.slice(CHANNELS, 0..turning))?;
        let rest = self.pending.read(input.slice(CHANNELS, turning..width))?;
        self.pending
            .store(Op::Copy(rest), output.slice(CHANNELS, turning..width))
    }

    fn table(&mut self, angles: Angles<'g>, tokens: usize) -> Result<Tensor> {
        let shape = Shape::rows(tokens, angles.rotation.channels);
        if self.is_trial() {
            return Ok(self.pending.constant(shape, &[]));
        }
        let is_fixed = angles
            .divisors
            .into_iter()
            .chain([angles.positions])
            .all(|one| self.uses.is_constant(one));
        let known = self
            .pending
            .tables
            .iter()
            .find(|(known, _)| *known == angles);
        if let Some(&(_, table)) = known.filter(|_| is_fixed) {
            return Ok(table);
        }
        let positions = self.integers(angles.positions)?;
        let divisors = angles
            .divisors
            .map(|node| node.kind().decode(&self.contents(node)?));
        let values = table(
            &angles.rotation,
            tokens,
            &positions,
            divisors.transpose()?.as_deref(),
        );
        let table = self.pending.constant(shape, &values);
        self.pending.tables.push((angles, table));
        Ok(table)
    }
}

/// A row for each token. `positions` has all tokens' first, then any second ones, and so on.
fn table(
    rotation: &Rotation,
    tokens: usize,
    positions: &[i64],
    divisors: Option<&[f32]>,
) -> Vec<f32> {
    let (width, pairs) = (rotation.channels, rotation.channels / 2);
    let magnitude = f64::from(magnitude(rotation));
    let mut table = vec![0.0; tokens * width];
    for pair in 0..pairs {
        let frequency =
            frequency(rotation, pair) / divisors.map_or(1.0, |all| f64::from(all[pair]));
        let [cosine, sine] = match rotation.form {
            RopeForm::Adjacent => [2 * pair, 2 * pair + 1],
            _ => [pair, pairs + pair],
        };
        let positions = &positions[position_of(rotation.form, pair) * tokens..];
        for (row, &position) in table.chunks_mut(width).zip(positions) {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            (row[cosine], row[sine]) = ((cos * magnitude) as f32, (sin * magnitude) as f32);
        }
    }
    table
}

/// Radians for each position. YaRN (arXiv:2309.00071) slows the slow pairs to stretch the context,
/// spares the fast ones, and blends the two along a ramp between them.
fn frequency(rotation: &Rotation, pair: usize) -> f64 {
    let plain = f64::from(rotation.base).powf(-2.0 * pair as f64 / rotation.channels as f64);
    let width = rotation.channels as f32;
    let [fast, slow] = rotation.turns.map(|turns| {
        let wavelength = rotation.context as f32 / turns;
        width / 2.0 * (wavelength / TAU).log(rotation.base)
    });
    let (fast, slow) = (fast.floor().max(0.0), slow.ceil().min(width - 1.0));
    let along = ((pair as f32 - fast) / (slow - fast).max(0.001)).clamp(0.0, 1.0);
    let spared = match rotation.extrapolation {
        // Without YaRN the ramp may be NaN.
        0.0 => 0.0,
        share => f64::from(share * (1.0 - along)),
    };
    plain * (spared + (1.0 - spared) * f64::from(rotation.interpolation))
}

/// YaRN sharpens attention as the context grows.
fn magnitude(rotation: &Rotation) -> f32 {
    match rotation.extrapolation {
        0.0 => rotation.magnitude,
        _ => rotation.magnitude * (1.0 - 0.1 * rotation.interpolation.ln()),
    }
}

/// Which of a token's positions turns `pair`.
fn position_of(form: RopeForm, pair: usize) -> usize {
    let (RopeForm::Sections(sections) | RopeForm::Interleaved(sections)) = form else {
        return 0;
    };
    let place = pair % sections.iter().sum::<usize>();
    let holds = |&section: &usize| match form {
        RopeForm::Interleaved(_) => place % 3 == section && place / 3 < sections[section],
        _ => place < sections[..=section].iter().sum(),
    };
    (0..3).find(holds).unwrap_or(3)
}

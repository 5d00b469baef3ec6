//! Turns a LoRA's keys for one layer into changes to its weights and its bias, checking every shape.

use super::change::{Axis, Change, Dora};
use super::delta::{Delta, Operand, Product, as_matrix};
use super::keys::{Keys, Piece, Role, Shapes};
use super::training::Training;
use crate::Result;
use crate::files::Tensors;

pub(super) struct Layer<'a> {
    /// In Diffusers.
    pub(super) name: &'a str,
    pub(super) keys: Keys<'a>,
    pub(super) lora: &'a Tensors,
    pub(super) shapes: &'a Shapes,
    pub(super) training: &'a Training,
    pub(super) strength: f32,
}

impl Layer<'_> {
    /// Adds to `changes`, each with its tensor's name. Returns the scale of its product, if it has one.
    pub(super) fn read(&self, changes: &mut Vec<(String, Change)>) -> Result<Option<f32>> {
        let bias = format!("{}.bias", self.name);
        let weight = match self.shapes.contains_key(self.name) {
            true => self.name.to_owned(),
            false => format!("{}.weight", self.name),
        };
        let shape = &self.shapes[&weight];
        let mut scale = None;
        if let Some((delta, rank)) = self.trained_product(shape)? {
            let alpha = self.key(Role::Alpha).map(|key| self.lora.scalar(key));
            let names = [&self.keys.spelling, self.name];
            let own = self.training.scale(names, alpha.transpose()?, rank)?;
            let change = Change::new(delta, own, self.strength).with_dora(self.dora(shape)?);
            changes.push((weight.clone(), change));
            scale = Some(own);
        } else if self.lacks_product() {
            return self.lacks_factor();
        }
        for (role, tensor) in [
            (Role::WeightDiff, &weight),
            (Role::SavedWeight, &weight),
            (Role::UpBias, &bias),
            (Role::BiasDiff, &bias),
            (Role::SavedBias, &bias),
        ] {
            let Some(key) = self.key(role) else { continue };
            let Some(shape) = self.shapes.get(tensor) else {
                bail!("{}: {} has no bias to change", self.lora.label(), self.name);
            };
            let operand = self.operand(key, shape)?;
            let change = match role {
                // PEFT's strength leaves these as they are.
                Role::SavedWeight | Role::SavedBias => {
                    Change::new(Delta::Replacement(operand, None), 1.0, 1.0)
                }
                _ => {
                    let scale = scale.filter(|_| role == Role::UpBias).unwrap_or(1.0);
                    Change::new(Delta::Plain(Product::Whole(operand)), scale, self.strength)
                }
            };
            changes.push((tensor.clone(), change));
        }
        Ok(scale)
    }

    fn key(&self, role: Role) -> Option<&str> {
        self.keys.roles.get(&role).copied()
    }

    /// Whether some key has no meaning without a product.
    fn lacks_product(&self) -> bool {
        let has = |role| self.key(role).is_some();
        let is_lone_alpha = has(Role::Alpha) && self.keys.roles.len() == 1;
        is_lone_alpha || has(Role::UpBias) || has(Role::PeftMagnitude) || has(Role::ComfyMagnitude)
    }

    fn lacks_factor<T>(&self) -> Result<T> {
        bail!("{} lacks a factor for {}", self.lora.label(), self.name)
    }

    /// That of LoRA, LoKr or LoHa, with the rank that divides its alpha.
    fn trained_product(&self, shape: &[usize]) -> Result<Option<(Delta, Option<usize>)>> {
        let (label, name, extent) = (self.lora.label(), self.name, as_matrix(shape));
        let pair = |role: fn(usize, Piece) -> Role, extent| -> Result<_> {
            let [first, second] = [0, 1].map(|at| self.product(|piece| role(at, piece), extent));
            match (first?, second?) {
                (Some(first), Some(second)) => Ok(Some([first, second])),
                (None, None) => Ok(None),
                _ => self.lacks_factor(),
            }
        };
        let lora = self.product(Role::Lora, Some(extent))?;
        let kinds = (
            lora,
            pair(Role::Lokr, None)?,
            pair(Role::Loha, Some(extent))?,
        );
        let (rank, delta) = match kinds {
            (None, None, None) => return Ok(None),
            (Some(product), None, None) => (product.inner(), Delta::Plain(product)),
            (None, None, Some(pair)) => (pair[0].inner(), Delta::Hadamard(pair)),
            (None, Some(pair), None) => {
                let [first, second] = pair.each_ref().map(Product::extent);
                ensure!(
                    [0, 1].map(|axis| first[axis].saturating_mul(second[axis])) == extent,
                    "{label}: LoKr's matrices for {name}, {first:?} and {second:?}, do not make \
                     {extent:?}"
                );
                (pair[1].inner().or(pair[0].inner()), Delta::Kronecker(pair))
            }
            _ => bail!("{label} holds more than one of LoRA, LoKr and LoHa for {name}"),
        };
        Ok(Some((delta, rank)))
    }

    /// A matrix that is stored whole or as two factors, which must make `extent` if that is given.
    fn product(
        &self,
        role: impl Fn(Piece) -> Role,
        extent: Option<[usize; 2]>,
    ) -> Result<Option<Product>> {
        let found = |key| self.lora.shape(key).map(as_matrix);
        let pieces = [Piece::Whole, Piece::Up, Piece::Down];
        Ok(Some(match pieces.map(|piece| self.key(role(piece))) {
            [None, None, None] => return Ok(None),
            [Some(whole), None, None] => Product::Whole(self.matrix(whole, found(whole)?)?),
            [None, Some(up), Some(down)] => {
                let [rank, columns] = found(down)?;
                let [rows, columns] = extent.unwrap_or([found(up)?[0], columns]);
                Product::Factored {
                    down: self.matrix(down, [rank, columns])?,
                    up: self.matrix(up, [rows, rank])?,
                }
            }
            _ => return self.lacks_factor(),
        }))
    }

    /// A convolution's factors count as matrices, with their later axes joined.
    fn matrix(&self, key: &str, extent: [usize; 2]) -> Result<Operand> {
        let (found, extent) = (self.lora.shape(key)?, extent.map(|len| len.max(1)));
        let fits = found.len() >= 2 && as_matrix(found) == extent;
        self.lora.check(key, if fits { found } else { &extent })?;
        Operand::new(self.lora, key, extent)
    }

    /// A tensor of `shape`, but for axes of length 1.
    fn operand(&self, key: &str, shape: &[usize]) -> Result<Operand> {
        let found = self.lora.shape(key)?;
        let is_long = |len: &&usize| **len != 1;
        let fits = (found.iter().filter(is_long)).eq(shape.iter().filter(is_long));
        self.lora.check(key, if fits { found } else { shape })?;
        Operand::new(self.lora, key, as_matrix(shape))
    }

    fn dora(&self, shape: &[usize]) -> Result<Option<Dora>> {
        let [outputs, inputs] = as_matrix(shape);
        let magnitudes = [Role::PeftMagnitude, Role::ComfyMagnitude].map(|role| self.key(role));
        Ok(Some(match magnitudes {
            [None, None] => return Ok(None),
            [Some(key), None] => Dora::Peft(self.operand(key, &[outputs])?),
            [None, Some(key)] if self.lora.shape(key)?.first() == Some(&outputs) => {
                Dora::Comfy(self.operand(key, &[outputs])?, Axis::Rows)
            }
            [None, Some(key)] => Dora::Comfy(self.operand(key, &[inputs])?, Axis::Columns),
            _ => bail!("{} has two magnitudes for {}", self.lora.label(), self.name),
        }))
    }
}

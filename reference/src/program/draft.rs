//! Writes a [`Case`]: gives each tensor a slot, and draws its values.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;

use heterovdiff_layout::program::{Builder, Element, Gemm, Matrix, Op, Shape, Tensor};

use super::case::Run;
use super::values::{Index, Values, address, store};
use super::{Case, Measure};
use crate::Rng;

/// Any two or four of these bytes are a NaN.
const POISON: u8 = 0xFF;
/// Bytes after an output, where a write past its end shows.
const MARGIN: usize = 128;
/// All matrices share this slot.
const WEIGHTS: usize = 0;

/// How a tensor lies in its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Token-major, with no gaps.
    Dense,
    /// All tokens of a head together.
    HeadMajor,
    /// Token-major, at an odd offset, with odd gaps after each head, token and batch.
    Gapped,
    /// All tokens of a channel together.
    Transposed,
    /// With a gap after each value.
    Spread,
}

impl Layout {
    /// Every layout.
    pub const ALL: &[Self] = &[
        Self::Dense,
        Self::HeadMajor,
        Self::Gapped,
        Self::Transposed,
        Self::Spread,
    ];

    fn apply(self, dense: Tensor) -> Tensor {
        let [_, tokens, heads, channels] = dense.shape.at(&[]);
        match self {
            Self::Dense => dense,
            Self::HeadMajor => dense.head_major(),
            Self::Gapped => {
                let row = heads * (channels + 3) + 2;
                let moved = dense.at(3 * dense.element.bytes());
                moved.with_strides([tokens * row + 7, row, channels + 3, 1])
            }
            Self::Transposed => {
                let head = tokens * channels;
                dense.with_strides([heads * head, 1, head, tokens])
            }
            Self::Spread => dense.with_strides(dense.strides.map(|stride| 2 * stride)),
        }
    }
}

/// A type and a layout. A type alone is dense.
#[derive(Clone, Copy, Debug)]
pub struct Form(pub Element, pub Layout);

impl From<Element> for Form {
    fn from(element: Element) -> Self {
        Self(element, Layout::Dense)
    }
}

type Fill = Box<dyn Fn(&mut Rng, Index) -> f32>;

/// A case that is being written. Make all its tensors before its first run.
///
/// Its functions panic if the program is not valid.
pub struct Draft {
    /// The program of the next run.
    pub builder: Builder<'static>,
    /// Draws all values.
    pub rng: Rng,
    /// Each slot, with its matrices but no inputs.
    images: Vec<Vec<u8>>,
    inputs: Vec<(Tensor, Fill)>,
    case: Case,
}

impl Draft {
    /// An empty case, whose name seeds its values.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        let mix = |seed: u64, byte| Rng::new(seed ^ u64::from(byte)).bits();
        Self {
            builder: Builder::new(),
            rng: Rng::new(name.bytes().fold(0, mix)),
            images: vec![vec![POISON; Matrix::ALIGN]],
            inputs: Vec::new(),
            case: Case {
                name,
                runs: Vec::new(),
                measure: None,
                has_large_scores: false,
                blames_any: false,
            },
        }
    }

    /// A tensor in a new slot, which ends where it does. It has no values yet.
    pub fn tensor(&mut self, form: impl Into<Form>, shape: Shape) -> Tensor {
        let Form(element, layout) = form.into();
        let tensor = layout.apply(Tensor::new(self.images.len(), element, shape));
        self.images.push(vec![POISON; tensor.bytes(&[]).end]);
        tensor
    }

    /// Gives `tensor` the values of `fill` in each later run.
    pub fn fill(&mut self, tensor: Tensor, fill: impl Fn(&mut Rng, Index) -> f32 + 'static) {
        self.inputs.retain(|(other, _)| *other != tensor);
        self.inputs.push((tensor, Box::new(fill)));
    }

    /// An input of normal values.
    pub fn normal(
        &mut self,
        form: impl Into<Form>,
        shape: Shape,
        mean: f32,
        spread: f32,
    ) -> Tensor {
        let tensor = self.tensor(form, shape);
        self.fill(tensor, move |rng, _| mean + spread * rng.gaussian());
        tensor
    }

    /// An input of standard normal values.
    pub fn input(&mut self, form: impl Into<Form>, shape: Shape) -> Tensor {
        self.normal(form, shape, 0.0, 1.0)
    }

    /// A mask of normal terms that hides a quarter of the keys, in each of the ways to do so.
    pub fn mask(&mut self, form: impl Into<Form>, shape: Shape) -> Tensor {
        let mask = self.tensor(form, shape);
        self.fill(mask, |rng, _| match rng.below(12) {
            0 => f32::NEG_INFINITY,
            1 => -1e30,
            2 => heterovdiff_layout::program::Attention::HIDDEN,
            _ => rng.gaussian(),
        });
        mask
    }

    /// Lists for sparse attention. Every fifth is empty, and the others list about half the groups.
    pub fn lists(&mut self, form: impl Into<Form>, shape: Shape) -> Tensor {
        let lists = self.tensor(form, shape);
        self.fill(lists, |rng, [batch, group, head, _]| {
            let is_empty = (batch + group + head) % 5 == 3;
            [0.0, -1.0, 1.0, 3.0][rng.below(if is_empty { 2 } else { 4 })]
        });
        lists
    }

    /// The keys and the values of a cache, with guard bytes on each side.
    pub fn cache(&mut self, element: Element, shape: Shape) -> [Tensor; 2] {
        let halves = Tensor::cache(self.images.len(), Tensor::CACHE_ALIGN, element, shape);
        let bytes = halves[1].bytes(&[]).end + MARGIN;
        self.images.push(vec![POISON; bytes]);
        halves
    }

    /// A matrix of these weights, `[outputs][inputs]`.
    pub fn matrix_of(&mut self, inputs: usize, weights: &[f32]) -> Matrix {
        let image = &mut self.images[WEIGHTS];
        let matrix = Matrix::new(WEIGHTS, inputs, weights.len() / inputs).at(image.len());
        image.resize(matrix.bytes().end, POISON);
        matrix.quantise(image, weights).expect("finite weights");
        matrix
    }

    /// A matrix whose results are about `gain` times the size of its inputs. Columns differ in size.
    pub fn matrix(&mut self, inputs: usize, outputs: usize, gain: f32) -> Matrix {
        let mut weights = Vec::with_capacity(inputs * outputs);
        for _ in 0..outputs {
            // Uniform values up to `peak` have a variance of a third of its square.
            let peak = gain * (0.5 + self.rng.uniform()) * libm::sqrtf(3.0 / inputs as f32);
            weights.extend((0..inputs).map(|_| peak * (2.0 * self.rng.uniform() - 1.0)));
        }
        self.matrix_of(inputs, &weights)
    }

    /// A GEMM with no bias that keeps the size of its values.
    pub fn gemm(&mut self, input: Tensor, outputs: usize) -> Gemm {
        Gemm::new(input, self.matrix(input.shape.width(), outputs, 1.0))
    }

    /// The same with a bias.
    pub fn linear(&mut self, input: Tensor, outputs: usize) -> Gemm {
        let bias = self.normal(Element::F32, Shape::vector(outputs), 0.0, 0.5);
        self.gemm(input, outputs).with_bias(bias)
    }

    /// Gives `gemm` an adapter.
    pub fn adapt(&mut self, gemm: Gemm, rank: usize) -> Gemm {
        let down = self.matrix(gemm.weights.inputs, rank, 1.0);
        gemm.with_adapter(down, self.matrix(rank, gemm.weights.outputs, 0.5))
    }

    /// Adds `op`, with its result in an `F16` local.
    pub fn local(&mut self, op: impl Into<Op>) -> Tensor {
        self.builder.local(op)
    }

    /// Adds `op`, with its result in a new slot.
    pub fn output(&mut self, form: impl Into<Form>, op: impl Into<Op>) -> Tensor {
        let op = op.into();
        self.output_as(form, Builder::new().local(op).shape, op)
    }

    /// The same, with a result of this shape.
    pub fn output_as(&mut self, form: impl Into<Form>, shape: Shape, op: impl Into<Op>) -> Tensor {
        let output = self.tensor(form, shape);
        let image = self.images.last_mut().expect("the output's slot");
        image.extend([POISON; MARGIN]);
        self.builder.write(op, output);
        output
    }

    /// Sets how every result is measured.
    pub fn measure_by(&mut self, measure: Measure) {
        self.case.measure = Some(measure);
    }

    pub(super) fn note_large_scores(&mut self) {
        self.case.has_large_scores = true;
    }

    pub(super) fn blame_any(&mut self) {
        self.case.blames_any = true;
    }

    /// Adds a run of the program so far, on fresh inputs.
    pub fn run(&mut self, lengths: &[usize]) {
        let program = self.builder.program();
        let program = program.unwrap_or_else(|error| panic!("{}: {error}", self.case.name));
        let mut buffers = self.images.clone();
        for (tensor, fill) in &self.inputs {
            let sizes = tensor.shape.at(lengths);
            let values = Values::from_fn(sizes, |index| fill(&mut self.rng, index).into());
            values.store(tensor, &mut buffers[tensor.place.slot().unwrap_or(0)], 0);
        }
        self.case.runs.push(Run {
            records: program.as_bytes().into(),
            lengths: lengths.into(),
            buffers,
        });
    }

    /// Makes one value of one input `value`, in the last run.
    pub(super) fn spoil(&mut self, value: f32) {
        let run = self.case.runs.last_mut().expect("a run");
        let (tensor, _) = self.inputs[self.rng.below(self.inputs.len())];
        let index = tensor
            .shape
            .at(&run.lengths)
            .map(|size| self.rng.below(size));
        let buffer = &mut run.buffers[tensor.place.slot().unwrap_or(0)];
        store(
            tensor.element,
            &mut buffer[address(&tensor, index)..],
            value.into(),
        );
    }

    /// The case. If it has no run yet, it gets one with no lengths.
    #[must_use]
    pub fn finish(mut self) -> Case {
        if self.case.runs.is_empty() {
            self.run(&[]);
        }
        self.case
    }
}

//! The C interface, called as C would call it, on the instruction model.

// Every pointer here is to a live allocation of this file's, or is one that the call must refuse.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod header;
mod kernels;
mod programs;
mod refusals;

use std::ffi::CStr;
use std::ptr;

use half::f16;
use hexagon_ops_c::*;
use hvx_hmx_sys::Tile;

/// Owns what the structs of a test point to. Every allocation is aligned for a tile.
#[derive(Default)]
struct Memory(Vec<Vec<Tile>>);

impl Memory {
    fn buffer(&mut self, bytes: usize) -> Buffer {
        // A spare tile keeps a pointer valid when a test moves it.
        let tiles = vec![Tile::default(); bytes / Tile::BYTES + 2];
        let data = self.0.push_mut(tiles).as_mut_ptr().cast();
        Buffer { data, bytes }
    }

    /// With one value more in a stride than in a row.
    fn matrix(&mut self, element: u32, columns: usize, values: &[f32]) -> Matrix {
        let (rows, stride) = (values.len() / columns, columns + 1);
        let size = if element == HVD_F16 { 2 } else { 4 };
        let Buffer { data, bytes } = self.buffer((rows * stride - 1) * size);
        for (at, &value) in values.iter().enumerate() {
            let at = at + at / columns;
            match element {
                HVD_F16 => unsafe { data.cast::<f16>().add(at).write(f16::from_f32(value)) },
                _ => unsafe { data.cast::<f32>().add(at).write(value) },
            }
        }
        Matrix {
            data,
            bytes,
            rows,
            columns,
            stride,
            element,
        }
    }

    fn zeros(&mut self, element: u32, rows: usize, columns: usize) -> Matrix {
        self.matrix(element, columns, &vec![0.0; rows * columns])
    }

    fn floats(&mut self, values: &[f32]) -> Buffer {
        let Matrix { data, bytes, .. } = self.matrix(HVD_F32, values.len(), values);
        Buffer { data, bytes }
    }

    /// `values` is `[outputs][inputs]`.
    fn weights(&mut self, inputs: usize, values: &[f32]) -> Weights {
        let outputs = values.len() / inputs;
        let Buffer { data, bytes } = self.buffer((inputs + 4) * outputs);
        let weights = Weights {
            data,
            bytes,
            inputs,
            outputs,
        };
        let Buffer { data, bytes } = self.floats(values);
        let values = Matrix {
            data,
            bytes,
            rows: outputs,
            columns: inputs,
            stride: 0,
            element: HVD_F32,
        };
        succeeds(|message| unsafe { hvd_quantise(&values, &weights, message) });
        weights
    }

    fn npu(&mut self, vtcm_bytes: usize) -> Npu {
        Npu {
            size: size_of::<Npu>(),
            vtcm: self.buffer(vtcm_bytes),
            run_phase: None,
            pool: ptr::null_mut(),
        }
    }

    /// Fills in the scratch, and makes the least VTCM, as `query` asks.
    fn provide<T>(
        &mut self,
        args: &mut T,
        scratch: fn(&mut T) -> &mut Buffer,
        query: unsafe extern "C" fn(*const T, *mut Needs, *mut Message) -> Status,
    ) -> Npu {
        let mut needs = Needs::default();
        succeeds(|message| unsafe { query(args, &mut needs, message) });
        *scratch(args) = self.buffer(needs.scratch_bytes);
        self.npu(needs.vtcm_bytes)
    }
}

fn values(matrix: Matrix) -> Vec<f32> {
    let value = |at| match matrix.element {
        HVD_F16 => unsafe { matrix.data.cast::<f16>().add(at).read().to_f32() },
        _ => unsafe { matrix.data.cast::<f32>().add(at).read() },
    };
    (0..matrix.rows * matrix.columns)
        .map(|at| value(at + at / matrix.columns))
        .collect()
}

/// The code and the message of a call.
struct Outcome(Status, String);

fn outcome(call: impl FnOnce(*mut Message) -> Status) -> Outcome {
    let text = [1; HVD_MESSAGE_BYTES];
    let mut message = Message { text };
    let status = call(&mut message);
    let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(&message.text)).unwrap();
    Outcome(status, text.to_str().unwrap().into())
}

impl Outcome {
    #[track_caller]
    fn succeeds(self) {
        assert_eq!((self.0, &*self.1), (HVD_OK, ""));
    }

    #[track_caller]
    fn fails(self, status: Status, named: &str) {
        assert_eq!(self.0, status, "{named}: {}", self.1);
        assert!(self.1.contains(named), "{named}: {}", self.1);
    }
}

#[track_caller]
fn succeeds(call: impl FnOnce(*mut Message) -> Status) {
    outcome(call).succeeds();
}

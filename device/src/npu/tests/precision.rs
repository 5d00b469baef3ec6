//! Programs of several precisions in one session, and a chip that has only FP16.

use heterovdiff_layout::message::Probe;
use hvx_hmx_sys::check;
use hvx_hmx_sys::model::{IntegerFault, Settings};

use super::*;
use crate::program::{Gemm, Matrix};

const TOKENS: usize = 128;
const WIDTH: usize = 256;

/// Gives a closure that runs one product, at the device's precision.
fn product(device: &Device) -> impl FnMut() -> Vec<f32> + use<> {
    let rows = |slot| Tensor::new(slot, Element::F32, Shape::rows(TOKENS, WIDTH));
    let (mut builder, matrix, mut rng) =
        (Builder::new(), Matrix::new(0, WIDTH, WIDTH), Rng::new(1));
    builder.write(Gemm::new(rows(1), matrix), rows(2));
    let mut prepared = device.prepare(builder.program().unwrap()).unwrap();
    let buffers = [0, 1, 2].map(|slot| {
        device
            .allocate(prepared.program().buffer_bytes(slot))
            .unwrap()
    });
    let weights = rng.gaussians(WIDTH * WIDTH, 0.0, 1.0);
    matrix
        .quantise(&mut buffers[0].write().unwrap(), &weights)
        .unwrap();
    let input = rng.gaussians(TOKENS * WIDTH, 0.0, 1.0);
    buffers[1]
        .write()
        .unwrap()
        .floats_mut()
        .copy_from_slice(&input);
    move || {
        prepared.run(&buffers.each_ref(), &[]).unwrap();
        buffers[2].read().unwrap().floats().to_vec()
    }
}

fn open(precision: Precision) -> Device {
    Npu::open_model(1, MODEL_VTCM_BYTES, precision)
        .unwrap()
        .into()
}

#[test]
fn each_program_keeps_the_precision_that_it_was_prepared_at() {
    let (device, all) = (open(Precision::F16), Precision::ALL.iter());
    let alone = Vec::from_iter(all.clone().map(|&one| product(&open(one))()));
    assert!(alone[0] != alone[1] && alone[1] != alone[2]);
    let mut shared = Vec::from_iter(all.map(|&one| {
        let device = device.with_npu_precision(one).unwrap();
        assert_eq!(
            (device.npu_precision(), device.npu_precision_note()),
            (Some(one), None)
        );
        product(&device)
    }));
    for index in [0, 2, 1] {
        assert!(shared[index]() == alone[index]);
    }
}

#[test]
fn a_chip_that_fails_the_integer_known_answer_keeps_to_fp16() {
    let expected = product(&open(Precision::F16))();
    for fault in [IntegerFault::OneBiasSet, IntegerFault::ShortTiles] {
        let mut settings = Settings::DEFAULT;
        settings.integer_fault = Some(fault);
        let device = settings.apply(|| open(Precision::Int8));
        assert_eq!(device.npu_precision(), Some(Precision::F16));
        assert!(device.npu_precision_note().unwrap().contains("not int8"));
        assert!(product(&device)() == expected);
        let content = device.with_npu_precision(Precision::F16).unwrap();
        assert_eq!(content.npu_precision_note(), None);
    }
}

#[test]
fn a_session_in_fp16_asks_nothing_of_integer_hmx() {
    /// Dies of any request that could lead to an integer instruction.
    struct Brittle(Model<Machine>);
    impl Transport for Brittle {
        fn invoke(
            &mut self,
            request: &[u8],
            reply: &mut Reply,
            watch: Watch<'_>,
        ) -> Result<(), String> {
            let is_integer = |index: u32| {
                let behaviour = (index as usize).checked_sub(check::instructions().count());
                behaviour.is_some_and(|index| check::BEHAVIOURS[index].is_integer())
            };
            match Request::parse(request) {
                Ok(Request::Precision(_)) => Err("died".into()),
                Ok(Request::Probe(Probe { index, .. })) if is_integer(index) => Err("died".into()),
                _ => self.0.invoke(request, reply, watch),
            }
        }

        fn share(&mut self, region: &Region, sharing: Sharing) -> Result<i32, String> {
            self.0.share(region, sharing)
        }

        fn unshare(&mut self, id: i32) {
            self.0.unshare(id);
        }
    }
    let start = |precision| {
        let link = Link::new(Brittle(model()));
        Npu::start(link, Arc::new(Memfd), Backend::Model, None, precision)
    };
    product(&start(Precision::F16).unwrap().into())();
    let refusal = start(Precision::Int16).err().unwrap().to_string();
    assert!(refusal.contains("the precision f16"), "{refusal}");
}

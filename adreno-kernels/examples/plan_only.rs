//! Carries out a plan with the caller's own OpenCL code. Nothing here needs the feature `launcher`.

#![allow(
    unsafe_code,
    deprecated,
    reason = "this is a caller's own OpenCL 1.2 code"
)]

use std::error::Error;

use adreno_kernels::{Argument, Attention, DotProduct, Element, Kernels, Plan, Profile, Role};
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::memory::{Buffer, CL_MEM_COPY_HOST_PTR};
use opencl3::types::CL_BLOCKING;
use opencl3::{command_queue::CommandQueue, context::Context, program::Program};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Runs `plan` on FP32 `inputs`, and returns its FP32 buffer `output`.
pub fn run(context: &Context, plan: &Plan, inputs: &[(&str, &[f32])]) -> Result<Vec<f32>> {
    let queue = CommandQueue::create_default(context, 0)?;
    let mut programs = Vec::new();
    for program in plan.programs() {
        programs.push(Program::create_and_build_from_source(
            context,
            &program.source,
            &program.options,
        )?);
    }

    let mut buffers = Vec::new();
    for need in plan.buffers() {
        // All ones is how the status must start, and will do for the rest.
        let mut words = vec![u32::MAX; need.bytes.div_ceil(4)];
        if let Some((_, values)) = inputs.iter().find(|(name, _)| *name == need.name) {
            words
                .iter_mut()
                .zip(*values)
                .for_each(|(word, value)| *word = value.to_bits());
        }
        // SAFETY: the driver copies `words` during the call.
        buffers.push(unsafe {
            Buffer::<u32>::create(
                context,
                CL_MEM_COPY_HOST_PTR,
                words.len(),
                words.as_mut_ptr().cast(),
            )
        }?);
    }

    for dispatch in plan.dispatches() {
        let (kernel, lanes) = (
            Kernel::create(&programs[dispatch.program], dispatch.kernel)?,
            plan.programs()[dispatch.program].lanes,
        );
        let mut call = ExecuteKernel::new(&kernel);
        // SAFETY: the arguments are the plan's, and each buffer has the size that it asks for.
        unsafe {
            // The first work-group. On a phone, cut a long dispatch into runs of work-groups.
            call.set_arg(&0_u32);
            for argument in &dispatch.arguments {
                match argument {
                    Argument::Buffer(index) => call.set_arg(&buffers[*index]),
                    Argument::Word(word) => call.set_arg(word),
                    Argument::Float(value) => call.set_arg(value),
                };
            }
            call.set_global_work_size(dispatch.groups * lanes)
                .set_local_work_size(lanes)
                .enqueue_nd_range(&queue)?;
        }
    }

    let mut output = Vec::new();
    for (need, buffer) in plan.buffers().iter().zip(&buffers) {
        let mut words = vec![0; need.bytes / 4];
        // SAFETY: the read blocks, and the buffer is at least as long as `words`.
        unsafe { queue.enqueue_read_buffer(buffer, CL_BLOCKING, 0, &mut words, &[]) }?;
        match need.role {
            Role::Status if words != [u32::MAX] => return Err("a value is not finite".into()),
            Role::Output => output = words.into_iter().map(f32::from_bits).collect(),
            _ => {}
        }
    }
    Ok(output)
}

fn main() -> Result<()> {
    let kernels = Kernels::new(Profile::Adreno, DotProduct::Plain);
    let plan = Attention::new(1, 2, 1, 64, Element::F32).plan(&kernels)?;
    let device = *get_all_devices(CL_DEVICE_TYPE_ALL)?
        .first()
        .ok_or("no OpenCL device")?;
    let values = [[1.0; 64], [3.0; 64]].concat();
    let inputs = [("q", &[0.5; 64][..]), ("k", &[0.25; 128]), ("v", &values)];
    let output = run(&Context::from_device(&Device::new(device))?, &plan, &inputs)?;
    println!("equal keys over values of 1 and 3 give {}", output[0]);
    Ok(())
}

//! Images over buffers, for the kernels that can read either.

use std::ptr;

use opencl3::memory as cl;
use opencl3::types::{cl_image_desc, cl_image_format};

use super::handle::Handle;
use super::{Buffer, Launcher};
use crate::{Argument, Plan};

const TEXEL_BYTES: usize = 16;

impl Launcher {
    /// Whether each of `plan`'s programs reads images. It does if it can take some, and all of them can be
    /// made. Without the `buffers`, that is judged from their sizes.
    pub(super) fn image_readers(&self, plan: &Plan, buffers: Option<&[Buffer]>) -> Vec<bool> {
        let has_image = |index: usize| {
            plan.buffers()[index].bytes.div_ceil(TEXEL_BYTES) <= self.device.image_texels
                && buffers.is_none_or(|buffers| self.image(&buffers[index]).is_some())
        };
        let mut readers = vec![None; plan.programs().len()];
        for dispatch in plan.dispatches() {
            for &position in &dispatch.images {
                let reads = readers[dispatch.program].get_or_insert(true);
                *reads = *reads
                    && matches!(dispatch.arguments[position], Argument::Buffer(index) if has_image(index));
            }
        }
        readers.iter().map(|&reads| reads == Some(true)).collect()
    }

    /// The image over as much of `buffer` as the device allows. It lives as long as the buffer.
    pub(super) fn image<'a>(&self, buffer: &'a Buffer) -> Option<&'a Handle> {
        let make = || {
            let format = cl_image_format {
                image_channel_order: cl::CL_RGBA,
                image_channel_data_type: cl::CL_UNSIGNED_INT32,
            };
            let description = cl_image_desc {
                image_type: cl::CL_MEM_OBJECT_IMAGE1D_BUFFER,
                image_width: (buffer.bytes() / TEXEL_BYTES).min(self.device.image_texels),
                image_height: 0,
                image_depth: 0,
                image_array_size: 0,
                image_row_pitch: 0,
                image_slice_pitch: 0,
                num_mip_levels: 0,
                num_samples: 0,
                buffer: buffer.raw(),
            };
            let (context, flags) = (self.context.raw(), cl::CL_MEM_READ_ONLY);
            // SAFETY: the image lies within the buffer, and the new reference is handed on.
            unsafe {
                let image =
                    cl::create_image(context, flags, &format, &description, ptr::null_mut());
                Some(Handle::new(image.ok()?, Handle::MEMORY))
            }
        };
        buffer.image.get_or_init(make).as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launcher::Device;
    use crate::plan::{Builder, Slot};
    use crate::{Kernels, Program, Traffic};

    /// Copies the last of `texels` texels, and then says whether it read an image.
    fn plan(texels: usize) -> Plan {
        let program = Program::new("last-texel", 1, 0).fragment(
            "KERNEL(1) last(DISPATCH, uint index, TEXELS input, __global uint4 *output) {
                 output[0] = TEXEL(input, index);
             #ifdef USE_IMAGES
                 output[1] = 1;
             #else
                 output[1] = 0;
             #endif
             }",
        );
        let mut builder = Builder::new(&Kernels::for_cpu(), "a test");
        builder
            .call(&program, "last", 1)
            .words([texels - 1])
            .texels_if(true, Slot::input("input"), texels * TEXEL_BYTES)
            .buffer(Slot::output("output"), 2 * TEXEL_BYTES)
            .done(0, Traffic::default());
        builder.into_plan()
    }

    #[test]
    fn a_buffer_is_read_through_an_image_where_one_can_be_made() {
        let mut launcher = Launcher::new(Device::find("").unwrap()).unwrap();
        launcher.device.image_texels = 8;
        let words = Vec::from_iter(0..40_u32);
        let [input, refused, output] = [(); 3].map(|()| launcher.upload(&words).unwrap());
        refused.image.set(None).unwrap();
        let last = |launcher: &mut Launcher, texels, input| {
            let buffers = [("input", input), ("output", &output)];
            launcher.run(&plan(texels), &buffers).unwrap();
            launcher.download::<u32>(&output).unwrap()[..5].to_vec()
        };
        assert_eq!(last(&mut launcher, 8, &input), [28, 29, 30, 31, 1]);
        assert_eq!(last(&mut launcher, 9, &input), [32, 33, 34, 35, 0]);
        assert_eq!(last(&mut launcher, 8, &refused), [28, 29, 30, 31, 0]);

        // The image is kept, and shows what the buffer holds now.
        launcher.write(&input, &[7_u32; 4]).unwrap();
        assert_eq!(last(&mut launcher, 1, &input), [7, 7, 7, 7, 1]);
        launcher.device.image_texels = 0;
        assert_eq!(last(&mut launcher, 1, &input), [7, 7, 7, 7, 0]);
    }
}

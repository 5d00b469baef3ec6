//! Compiles programs, or loads their binaries.

use std::{collections::HashMap, ffi::CString, ptr};

use opencl3::error_codes::CL_BUILD_PROGRAM_FAILURE;
use opencl3::{kernel, program as cl};

use super::error::{During, Error, Result};
use super::handle::Handle;
use super::{Buffer, Launcher};
use crate::{Dispatch, Plan, Program};

/// A program's name, and whether it reads images.
pub(super) type Key = (String, bool);

/// A program and those of its kernels that have been needed.
pub(super) struct Built {
    pub kernels: HashMap<&'static str, Kernel>,
    program: Handle,
}

pub(super) struct Kernel {
    pub handle: Handle,
    private_bytes: usize,
}

impl Launcher {
    /// Builds whatever `plan` needs, so that its first run does not.
    ///
    /// # Errors
    /// [`Error::Build`], or the driver's.
    pub fn prepare(&mut self, plan: &Plan) -> Result<()> {
        self.prepare_with(plan, None).map(drop)
    }

    /// Builds `plan` for `buffers`, if they are known. Returns the key of each of its programs.
    pub(super) fn prepare_with(
        &mut self,
        plan: &Plan,
        buffers: Option<&[Buffer]>,
    ) -> Result<Vec<Key>> {
        let names = plan.programs().iter().map(|program| program.name.clone());
        let keys: Vec<Key> = names.zip(self.image_readers(plan, buffers)).collect();
        for (program, key @ (_, images)) in plan.programs().iter().zip(&keys) {
            if !self.programs.contains_key(key) {
                let built = Built {
                    kernels: HashMap::new(),
                    program: self.build(program, *images)?,
                };
                self.programs.insert(key.clone(), built);
            }
        }
        for dispatch in plan.dispatches() {
            let program = &plan.programs()[dispatch.program];
            let built = self
                .programs
                .get_mut(&keys[dispatch.program])
                .expect("it was built above");
            if built.kernels.contains_key(dispatch.kernel) {
                continue;
            }
            let raw = kernel::create_kernel(built.program.raw(), &c_string(dispatch.kernel))
                .during("create a kernel")?;
            // SAFETY: the kernel was just created.
            let handle = unsafe { Handle::new(raw, Handle::KERNEL) };
            let info = |name| kernel::get_kernel_work_group_info(raw, self.device.raw(), name);
            let lanes = info(kernel::CL_KERNEL_WORK_GROUP_SIZE);
            let lanes = lanes.during("describe a kernel")?.to_size();
            if lanes < program.lanes {
                return Err(refusal(
                    program,
                    format!("its registers leave room for only {lanes} lanes"),
                ));
            }
            let private_bytes = info(kernel::CL_KERNEL_PRIVATE_MEM_SIZE)
                .map_or(0, |bytes| bytes.to_ulong() as usize);
            built.kernels.insert(
                dispatch.kernel,
                Kernel {
                    handle,
                    private_bytes,
                },
            );
        }
        Ok(keys)
    }

    /// For each dispatch of a `plan` that has run, [the bytes that its kernel spills](super::Trial::spilled_bytes).
    /// A CPU spills none, since all its variables are in private memory.
    #[doc(hidden)]
    #[must_use]
    pub fn spilled_bytes(&self, plan: &Plan) -> Vec<usize> {
        let readers = self.image_readers(plan, None);
        let spilled = |dispatch: &Dispatch| {
            let built = |images| {
                self.programs
                    .get(&(plan.programs()[dispatch.program].name.clone(), images))
            };
            let built = built(readers[dispatch.program]).or_else(|| built(false))?;
            let kernel = built.kernels.get(dispatch.kernel)?;
            self.device.is_gpu.then_some(kernel.private_bytes)
        };
        Vec::from_iter(
            plan.dispatches()
                .iter()
                .map(|one| spilled(one).unwrap_or(0)),
        )
    }

    fn build(&self, program: &Program, images: bool) -> Result<Handle> {
        if program.local_bytes > self.device.local_bytes {
            return Err(refusal(
                program,
                "the device has too little local memory".into(),
            ));
        }
        // The Khronos dot products are declared only for a device's own version of the language.
        let modern = program.needs_opencl_3() && self.device.driver.starts_with("OpenCL 3");
        let options = c_string(&format!(
            "{}{}{}",
            program.options,
            if modern { " -cl-std=CL3.0" } else { "" },
            if images { " -DUSE_IMAGES" } else { "" }
        ));
        let (context, devices, key) = (
            self.context.raw(),
            [self.device.raw()],
            (&program.source, &options),
        );
        let compile = |handle: &Handle| {
            cl::build_program(handle.raw(), &devices, &options, None, ptr::null_mut())
        };

        let cached = self.cache.load("binary", key).and_then(|binary| {
            // SAFETY: this driver made the binary, as its key and checksum show. The program is new.
            Some(unsafe {
                Handle::new(
                    cl::create_program_with_binary(context, &devices, &[&binary]).ok()?,
                    Handle::PROGRAM,
                )
            })
        });
        if let Some(handle) = cached.filter(|handle| compile(handle).is_ok()) {
            return Ok(handle);
        }

        let raw = cl::create_program_with_source(context, &[&program.source])
            .during("create a program")?;
        // SAFETY: the program was just created.
        let handle = unsafe { Handle::new(raw, Handle::PROGRAM) };
        match compile(&handle) {
            Err(CL_BUILD_PROGRAM_FAILURE) => {
                let log = cl::get_program_build_info(raw, devices[0], cl::CL_PROGRAM_BUILD_LOG)
                    .map(String::from)
                    .unwrap_or_default();
                let first = log
                    .lines()
                    .find(|line| line.contains("error"))
                    .or_else(|| log.lines().next());
                return Err(refusal(
                    program,
                    first
                        .unwrap_or("the compiler gives no reason")
                        .trim()
                        .into(),
                ));
            }
            result => result.during("build a program")?,
        }
        // PoCL would compile every kernel a second time to make a binary, and has a cache of its own.
        if self.device.is_gpu {
            self.cache.store("binary", key, || {
                let binaries = cl::get_program_info(raw, cl::CL_PROGRAM_BINARIES)
                    .ok()?
                    .to_vec_vec_uchar();
                binaries.into_iter().find(|binary| !binary.is_empty())
            });
        }
        Ok(handle)
    }
}

fn refusal(program: &Program, reason: String) -> Error {
    Error::Build {
        program: program.name.clone(),
        reason,
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("our own names and options hold no NUL")
}

//! From OpenCL C to a listing for an Adreno.
//!
//! Given source, Mesa leaves our arrays in private memory. So LLVM optimises it first, as it does within a
//! vendor's compiler, and Mesa is given SPIR-V.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context as _, anyhow, ensure};
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_GPU, Device, get_all_devices};
use opencl3::kernel::create_program_kernels;
use opencl3::program::Program;
use sha2::{Digest, Sha256};

use super::mesa::Mesa;
use crate::llvm::output;

const TARGET: [&str; 4] = ["-target", "spir64", "-emit-llvm", "-w"];
const OPTIONS: [&str; 10] = [
    "-cl-std=CL3.0",
    "-O2",
    // An Adreno's lanes are scalar.
    "-fno-slp-vectorize",
    "-fno-vectorize",
    "-Xclang",
    "-finclude-default-header",
    "-Dcl_khr_integer_dot_product",
    "-D__opencl_c_integer_dot_product_input_4x8bit_packed",
    // Mesa lacks Qualcomm's name for this instruction.
    "-Dqcom_dot8_acc=dot_acc_sat_4x8packed_su_int",
    "-DUSE_IMAGES",
];

/// Compiles for one GPU, and keeps the listings.
pub struct Compiler {
    pub mesa: Mesa,
    pub gpu: u32,
    pub folder: PathBuf,
}

impl Compiler {
    /// The listing of the program `name`. The one in the folder serves if it is of the same source.
    pub fn listing(&self, name: &str, source: &str) -> anyhow::Result<String> {
        let inputs = format!("{} {OPTIONS:?} {source}", self.mesa.version);
        let stamp = format!("; from {:x}\n", Sha256::digest(inputs));
        let path = self.folder.join(format!("{name}.txt"));
        let kept = fs::read_to_string(&path).unwrap_or_default();
        if kept.ends_with(&stamp) {
            return Ok(kept);
        }
        let work = tempfile::tempdir()?;
        let module = self.translate(source, &std::path::absolute(work.path())?)?;
        let mut child = self.mesa.with_adreno(self.gpu, &env::current_exe()?);
        let built = child.args(["adreno", "--build"]).arg(module).output()?;
        let log = String::from_utf8_lossy(&built.stderr).replace("MESA: info: ", "");
        let reason = log.lines().last().unwrap_or_default();
        ensure!(
            built.status.success(),
            "Mesa failed for an Adreno {} ({}): {reason}",
            self.gpu,
            built.status
        );
        let listing = log + &String::from_utf8(built.stdout)? + &stamp;
        fs::create_dir_all(&self.folder)?;
        fs::write(path, &listing)?;
        Ok(listing)
    }

    fn translate(&self, source: &str, work: &Path) -> anyhow::Result<PathBuf> {
        let [program, text, bitcode, module] =
            ["cl", "ll", "bc", "spv"].map(|kind| work.join("program").with_extension(kind));
        fs::write(&program, source)?;
        let mut clang = self.mesa.clang();
        clang.args(TARGET).args(OPTIONS).args(["-S", "-o", "-"]);
        let optimised = output(clang.arg(program))?;
        // The translator makes invalid SPIR-V of the hints on loops, which LLVM has acted on by now.
        let lines = optimised.lines();
        let lines = lines.map(|line| line.split_once(", !llvm.loop").map_or(line, |it| it.0));
        fs::write(&text, Vec::from_iter(lines).join("\n"))?;
        let mut clang = self.mesa.clang();
        output(
            clang
                .args(TARGET)
                .args(["-c", "-O0", "-o"])
                .args([&bitcode, &text]),
        )?;
        let mut translator = self.mesa.translator();
        translator.args([
            "--spirv-max-version=1.4",
            "--spirv-ext=+SPV_KHR_integer_dot_product",
        ]);
        output(translator.arg(bitcode).arg("-o").arg(&module))?;
        Ok(module)
    }
}

/// What the child process does under Mesa: builds `module`, and prints each kernel's private memory.
pub fn build(module: &Path) -> anyhow::Result<()> {
    let devices = get_all_devices(CL_DEVICE_TYPE_GPU).unwrap_or_default();
    let device = *devices.first().context("it offers no such GPU")?;
    let context = Context::from_device(&Device::new(device))?;
    let mut program = Program::create_from_il(&context, &fs::read(module)?)?;
    (program.build(&[device], "-cl-denorms-are-zero"))
        .map_err(|_| anyhow!(program.get_build_log(device).unwrap_or_default()))?;
    for kernel in create_program_kernels(&program)? {
        let (name, bytes) = (
            kernel.function_name()?,
            kernel.get_private_mem_size(device)?,
        );
        println!("; {name} has {bytes} private bytes");
    }
    Ok(())
}

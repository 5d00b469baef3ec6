//! Compiles and runs the manual's Rust. `xtask/tests/manual.rs` checks that no page is left out.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    gpu: "docs/gpu.md",
    instruction_model: "docs/instruction-model.md",
    npu_attention: "docs/npu-attention.md",
    npu_kernels: "docs/npu-kernels.md",
    programs: "docs/programs.md",
    your_model: "docs/your-model.md",
}

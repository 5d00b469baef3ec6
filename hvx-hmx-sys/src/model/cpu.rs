//! Runs the instruction model with the host's widest vectors.

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn has_avx2() -> bool {
    use std::is_x86_feature_detected as has;
    static FOUND: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| has!("avx2") && has!("f16c") && has!("fma"));
    *FOUND
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn has_vnni() -> bool {
    std::is_x86_feature_detected!("avx512bw") && std::is_x86_feature_detected!("avx512vnni")
}

/// Calls an `#[inline(always)]` function, compiled for AVX2 if this CPU has it.
macro_rules! fastest {
    ($function:path, ($($arg:ident: $type:ty),*) -> $out:ty) => {
        cfg_select! {
            target_arch = "x86_64" => {{
                #[target_feature(enable = "avx2,f16c,fma")]
                fn wide($($arg: $type),*) -> $out {
                    $function($($arg),*)
                }
                #[cold]
                #[inline(never)]
                fn narrow($($arg: $type),*) -> $out {
                    $function($($arg),*)
                }
                if crate::model::cpu::has_avx2() {
                    // SAFETY: the CPU has these features.
                    unsafe { wide($($arg),*) }
                } else {
                    narrow($($arg),*)
                }
            }}
            _ => { $function($($arg),*) }
        }
    };
}

pub(crate) use fastest;

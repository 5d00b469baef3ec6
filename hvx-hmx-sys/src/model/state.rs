//! Where the instruction model keeps its state.

use super::Settings;
use super::bypass::CacheState;
use super::dma::DmaState;
use super::hmx::HmxState;

/// HMX and DMA, which work while the thread that issued to them goes on.
pub(super) struct Units {
    pub(super) hmx: HmxState,
    pub(super) dma: DmaState,
    pub(super) cache: CacheState,
}

impl Units {
    const IDLE: Self = Self {
        hmx: HmxState::IDLE,
        dma: DmaState::IDLE,
        cache: CacheState::UNKNOWN,
    };
}

cfg_select! {
    target_arch = "hexagon" => {
        use spin::mutex::SpinMutex;
        use spin::RwLock;

        static SETTINGS: RwLock<Settings> = RwLock::new(Settings::DEFAULT);
        static UNITS: SpinMutex<Units> = SpinMutex::new(Units::IDLE);

        // SAFETY: its pointers are addresses for the units, which belong to no thread.
        unsafe impl Send for Units {}

        /// The settings in force.
        pub fn settings() -> Settings {
            *SETTINGS.read()
        }

        /// Replaces the settings.
        pub fn set_settings(settings: Settings) {
            *SETTINGS.write() = settings;
        }

        pub(super) fn with_units<R>(work: impl FnOnce(&mut Units) -> R) -> R {
            work(&mut UNITS.lock())
        }
    }
    _ => {
        use core::cell::{Cell, RefCell};
        use std::boxed::Box;

        std::thread_local! {
            static SETTINGS: Cell<Settings> = const { Cell::new(Settings::DEFAULT) };
            static UNITS: Box<RefCell<Units>> = Box::new(RefCell::new(Units::IDLE));
        }

        /// The settings in force on this thread.
        #[inline]
        pub fn settings() -> Settings {
            SETTINGS.get()
        }

        /// Replaces this thread's settings.
        pub fn set_settings(settings: Settings) {
            SETTINGS.set(settings);
        }

        pub(super) fn with_units<R>(work: impl FnOnce(&mut Units) -> R) -> R {
            UNITS.with(|units| work(&mut units.borrow_mut()))
        }
    }
}

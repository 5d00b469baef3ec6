//! The power manager, the resource manager, and a rival client of the NPU.
//!
//! VTCM faults while it is not held, and holds NaNs each time that it is taken. Nothing waits: a
//! wait for the rival is one refusal, so no test depends on time.

use core::ffi::{c_int, c_void};
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

use hexagon_sdk_sys::*;
use spin::mutex::SpinMutex;

use crate::linux;
use crate::services::{settings, shows};
use crate::wire::fault;

/// That of every thread, and so of the rival.
pub const PRIORITY: u16 = 192;
/// What `sysmon_set_dcvs_v3_protected_bus_corners` leaves in a reserved word of a vote.
pub const PROTECTED: u32 = 0xB05;
const FIRST_ID: u32 = 0x51;

pub type Callback = unsafe extern "C" fn(u32, *mut c_void) -> c_int;

pub static RESOURCES: SpinMutex<Resources> = SpinMutex::new(Resources {
    votes: 0,
    contexts: [None; 2],
    pages: [0; 2],
    newest: 0,
    holder: None,
    hmx_owner: None,
    rival_stay: 0,
    power_ups: 0,
    last_bytes: 0,
});
/// How often the rival has had VTCM and HMX.
static RIVAL_TURNS: AtomicU32 = AtomicU32::new(0);

/// What lies in a `compute_res_attr_t`.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub bytes: u32,
    pub wants_hmx: bool,
    pub is_cached: bool,
    /// With its argument.
    pub callback: Option<(Callback, usize)>,
    /// Filled by an acquire.
    pub address: usize,
}

#[derive(Clone, Copy)]
struct Holder {
    context: usize,
    priority: u16,
    is_asked: bool,
}

pub struct Resources {
    /// Bit `n` is set while a vote of type `n` stands.
    votes: u32,
    contexts: [Option<Attributes>; 2],
    /// Each context has its own VTCM, and they take turns, so that a new one has a new address.
    pages: [usize; 2],
    newest: usize,
    holder: Option<Holder>,
    pub hmx_owner: Option<u32>,
    /// How many more attempts to take them the rival will outlast.
    rival_stay: u32,
    power_ups: u32,
    /// The VTCM that was last taken.
    last_bytes: u32,
}

impl Resources {
    pub fn vote(&mut self, request: &HAP_power_request_t) -> c_int {
        let kind = u32::from(request.type_);
        let is_unknown = kind == HAP_power_set_HMX_v2 && settings().version < 75;
        let refusal = match kind == HAP_power_set_HMX {
            true => fault::NO_HMX_POWER,
            false => fault::NO_CLOCK_VOTES,
        };
        if is_unknown || shows(refusal) {
            return dsp_error(AEE_EUNSUPPORTED);
        }
        // SAFETY: any bits are valid in each member.
        let (power, clocks, hmx) = unsafe {
            let payload = &request.payload1;
            (payload.hvx, payload.dcvs_v3, payload.hmx_v2)
        };
        if kind == HAP_power_set_DCVS_v3 {
            let is_capped = settings().version >= 79 && clocks.reserved[6] != PROTECTED;
            let can_mark = !settings().lacks(b"sysmon_set_dcvs_v3_protected_bus_corners");
            assert!(!(is_capped && can_mark), "the bus vote is capped");
        }
        #[allow(non_upper_case_globals)]
        let is_up = match kind {
            // The client's class costs no power.
            HAP_power_set_apptype => false,
            HAP_power_set_DCVS_v3 => clocks.sleep_disable | clocks.core_params.min_corner != 0,
            HAP_power_set_HMX_v2 if hmx.set_power != 0 && hmx.power_up == 0 => {
                assert!(self.holder.is_none(), "HMX lost power while it was held");
                false
            }
            // Nothing else is known to withdraw it.
            HAP_power_set_HMX_v2 => hmx.set_clock != 0 || self.votes >> kind & 1 == 1,
            _ => power.power_up != 0,
        };
        self.set_votes(self.votes & !(1 << kind) | u32::from(is_up) << kind);
        0
    }

    pub fn destroy_client(&mut self) {
        let has_hmx_clock = self.votes >> HAP_power_set_HMX_v2 & 1 == 1;
        assert!(!has_hmx_clock, "HMX's clock vote was not withdrawn");
        self.set_votes(0);
    }

    fn set_votes(&mut self, votes: u32) {
        let [was_on, is_on] = [self.votes, votes].map(|votes| votes >> HAP_power_set_HMX & 1 == 1);
        if !is_on {
            assert!(self.holder.is_none(), "HMX lost power while it was held");
        }
        self.power_ups += u32::from(is_on && !was_on);
        self.votes = votes;
    }

    /// The id of a new context, or 0.
    pub fn acquire(&mut self, attributes: &mut Attributes) -> u32 {
        assert!(attributes.wants_hmx, "HMX was not asked for");
        let is_free = |&index: &usize| self.contexts[index].is_none();
        let index = [1 - self.newest, self.newest].into_iter().find(is_free);
        let index = index.expect("the library leaks contexts");
        if self.pages[index] == 0 {
            let page = (settings().vtcm_bytes as usize).next_power_of_two();
            let start = linux::map(2 * page, None).expect("VTCM can be mapped");
            self.pages[index] = (start as usize).next_multiple_of(page);
            self.protect(index, linux::NO_ACCESS);
        }
        attributes.address = self.pages[index];
        if !attributes.is_cached && !self.take(index, attributes.bytes) {
            return 0;
        }
        (self.contexts[index], self.newest) = (Some(*attributes), index);
        FIRST_ID + index as u32
    }

    pub fn release(&mut self, id: u32) {
        let (index, _) = self.context(id);
        if self.is_held_by(index) {
            self.give_back();
        }
        self.contexts[index] = None;
    }

    pub fn acquire_cached(&mut self, id: u32) -> bool {
        let (index, context) = self.context(id);
        assert!(context.is_cached, "the context is not in cache mode");
        self.take(index, context.bytes)
    }

    pub fn release_cached(&mut self, id: u32) {
        let (index, context) = self.context(id);
        let is_sound = context.is_cached && self.is_held_by(index);
        assert!(
            is_sound,
            "only a cached context that is held is handed over"
        );
        self.give_back();
    }

    pub fn update_priority(&mut self, id: u32, priority: u16) {
        let (index, _) = self.context(id);
        let holder = self.holder.as_mut().filter(|one| one.context == index);
        holder.expect("only a holder has a priority").priority = priority;
    }

    pub fn lock_hmx(&mut self, id: u32) {
        let has = |kind: u32| self.votes >> kind & 1 == 1;
        assert!(has(HAP_power_set_HMX), "HMX was locked without power");
        let has_own_clock = has(HAP_power_set_HMX_v2) || settings().version < 75;
        let is_fast = has(HAP_power_set_DCVS_v3) && has(HAP_power_set_HVX) && has_own_clock;
        assert!(
            is_fast || shows(fault::NO_CLOCK_VOTES),
            "HMX was locked without a clock vote"
        );
        let is_held = self.is_held_by(self.context(id).0);
        assert!(is_held, "HMX was locked while it was not held");
        let owner = self.hmx_owner.replace(linux::thread_id());
        assert!(owner.is_none(), "HMX was locked twice");
    }

    pub fn check_rival_served(&self) {
        let is_asked = self.holder.is_some_and(|holder| holder.is_asked);
        assert!(!is_asked, "a call ended while the rival waits");
    }

    pub fn check_all_returned(&self) {
        let is_idle = self.votes == 0 && self.contexts.iter().all(Option::is_none);
        assert!(is_idle, "the closed library kept a vote or VTCM");
        if shows(fault::TALLY) {
            let (ups, turns) = (self.power_ups, RIVAL_TURNS.load(SeqCst));
            linux::log(format_args!("power-ups: {ups}, rival's turns: {turns}."));
            linux::log(format_args!("last VTCM: {} MiB", self.last_bytes >> 20));
        }
    }

    fn context(&self, id: u32) -> (usize, Attributes) {
        let index = id.wrapping_sub(FIRST_ID) as usize;
        let context = self.contexts.get(index).copied().flatten();
        (index, context.expect("the id is of a context"))
    }

    fn is_held_by(&self, index: usize) -> bool {
        self.holder.is_some_and(|holder| holder.context == index)
    }

    fn take(&mut self, context: usize, bytes: u32) -> bool {
        assert!(self.holder.is_none(), "VTCM was taken while it was held");
        if self.rival_stay > 0 {
            self.rival_stay -= 1;
            return false;
        }
        let free = settings().vtcm_bytes >> u32::from(shows(fault::BUSY_VTCM));
        if shows(fault::NO_VTCM) || bytes > free {
            return false;
        }
        self.last_bytes = bytes;
        self.protect(context, linux::READ_WRITE);
        // SAFETY: nobody holds the pages. A phone's VTCM holds what its last user left.
        unsafe { (self.pages[context] as *mut u8).write_bytes(0xFF, bytes as usize) };
        self.holder = Some(Holder {
            context,
            priority: PRIORITY,
            is_asked: false,
        });
        true
    }

    fn give_back(&mut self) {
        assert!(self.hmx_owner.is_none(), "HMX was released while locked");
        let holder = self.holder.take().expect("it is held");
        self.protect(holder.context, linux::NO_ACCESS);
        if holder.is_asked {
            if RIVAL_TURNS.fetch_add(1, SeqCst) == 0 {
                self.rival_stay = settings().first_stay;
            }
            linux::futex_wake(RIVAL_TURNS.as_ptr(), 1);
        }
    }

    fn protect(&self, context: usize, protection: usize) {
        let bytes = settings().vtcm_bytes as usize;
        // SAFETY: any use of VTCM that is not held is meant to fault.
        unsafe { linux::protect(self.pages[context] as *mut u8, bytes, protection) };
    }
}

/// The rival asks for VTCM and HMX. Returns whether the library was told, as it is only if it holds
/// them at a lower priority, with a callback.
pub fn rival_asks() -> bool {
    let mut resources = RESOURCES.lock();
    let contexts = resources.contexts;
    let holder = resources.holder.as_mut();
    let Some(holder) = holder.filter(|one| one.priority > PRIORITY && !one.is_asked) else {
        return false;
    };
    let Some((callback, state)) = contexts[holder.context].and_then(|one| one.callback) else {
        return false;
    };
    holder.is_asked = true;
    let id = FIRST_ID + holder.context as u32;
    drop(resources);
    // SAFETY: the library gave the two together.
    unsafe { callback(id, state as *mut c_void) };
    true
}

/// [`rival_asks`], and waits for its turn.
pub fn rival_waits() {
    let turns = RIVAL_TURNS.load(SeqCst);
    if rival_asks() {
        while RIVAL_TURNS.load(SeqCst) == turns {
            linux::futex_wait(RIVAL_TURNS.as_ptr(), turns);
        }
    }
}

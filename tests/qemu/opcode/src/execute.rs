//! Runs one packet's calls on the instruction model.

use core::ptr::with_exposed_provenance_mut as pointer;
use core::slice;

use hvx_hmx_sys::Vector;
use hvx_hmx_sys::raw::{self, Register};

use crate::{Call, Frame, Operand};

/// What the 128 visible bytes of a qfloat register hold: NaN in either width.
const POISON: Vector = Vector::from_lanes([u32::MAX; 32]);

/// `arguments` is a count and then that many calls. Returns the address after them.
#[unsafe(no_mangle)]
unsafe extern "C" fn opcode_execute(frame: &mut Frame, arguments: *const usize) -> *const Call {
    // SAFETY: the trampoline put them there.
    let calls: &[Call] = unsafe { slice::from_raw_parts(arguments.add(1).cast(), *arguments) };
    if let [call] = calls
        && let Some(unit) = call.operation.checked_sub(Call::FIRST_UNIT)
    {
        let value = |source: Operand| frame.scalars[usize::from(source.register)] as usize;
        let (run, operands) = (raw::PACKETS[unit as usize].run, call.sources.map(value));
        // SAFETY: the library answers for its addresses, as it does on silicon.
        unsafe { run(operands, &mut frame.scalar_result) };
    } else {
        run_vector_calls(frame, calls);
    }
    calls.as_ptr_range().end
}

/// Every instruction of a packet reads before any writes, so results are kept on the way back.
fn run_vector_calls(frame: &mut Frame, calls: &[Call]) {
    let Some((call, rest)) = calls.split_first() else {
        return;
    };
    let sources = [0, 1].map(|index| read(frame, call.sources[index]));
    let (_, operation) = raw::OPERATIONS[call.operation as usize];
    let results = operation(&mut &sources[..]);
    run_vector_calls(frame, rest);
    for (&operand, value) in call.results.iter().zip(&results) {
        write(frame, operand, value);
    }
}

fn read(frame: &Frame, operand: Operand) -> Register {
    let register = usize::from(operand.register);
    let plain = |vector| [vector, Vector::zero()];
    match operand.kind {
        Operand::VECTOR => plain(frame.vectors[register]),
        Operand::QFLOAT => {
            assert!(
                frame.holds_qfloat[register],
                "a qfloat was read after a load or a copy had dropped its hidden bits"
            );
            frame.qfloats[register]
        }
        Operand::LOADED => {
            let base =
                pointer::<Vector>(frame.scalars[register] as usize / Vector::BYTES * Vector::BYTES);
            // SAFETY: the packet itself loads from there.
            plain(unsafe { *base.offset(operand.offset.into()) })
        }
        _ => plain(POISON),
    }
}

fn write(frame: &mut Frame, operand: Operand, value: &Register) {
    let register = usize::from(operand.register);
    match operand.kind {
        Operand::VECTOR => {
            frame.vector_results[register] = value[0];
            frame.holds_qfloat[register] = false;
        }
        Operand::QFLOAT => {
            frame.vector_results[register] = POISON;
            frame.qfloats[register] = *value;
            frame.holds_qfloat[register] = true;
        }
        Operand::PREDICATE => frame.predicate_results[register] = value[0],
        _ => {}
    }
}

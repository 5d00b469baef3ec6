//! Reads the pickle inside a PyTorch file as data.
//!
//! A pickle is a program for a stack machine, and can name any Python function to call. This machine
//! calls nothing. It knows the few names with which `torch.save` describes tensors and plain
//! containers, records what they describe, and refuses every other name.

use std::collections::HashMap;

use safetensors::Dtype;

use crate::error::excerpt;
use crate::{Error, Result};

/// A tensor takes about 25, so this is room for 40,000 of them in under 100 MB.
const MAX_OBJECTS: usize = 1 << 20;
const MAX_AXES: usize = 16;

/// Each type's name in `torch`, and that of its storage class, which newer types do not have.
const DTYPES: [(&str, Option<&str>, Dtype); 12] = [
    ("float64", Some("DoubleStorage"), Dtype::F64),
    ("float32", Some("FloatStorage"), Dtype::F32),
    ("float16", Some("HalfStorage"), Dtype::F16),
    ("bfloat16", Some("BFloat16Storage"), Dtype::BF16),
    ("float8_e4m3fn", None, Dtype::F8_E4M3),
    ("float8_e5m2", None, Dtype::F8_E5M2),
    ("int64", Some("LongStorage"), Dtype::I64),
    ("int32", Some("IntStorage"), Dtype::I32),
    ("int16", Some("ShortStorage"), Dtype::I16),
    ("int8", Some("CharStorage"), Dtype::I8),
    ("uint8", Some("ByteStorage"), Dtype::U8),
    ("bool", Some("BoolStorage"), Dtype::BOOL),
];

/// An index among a pickle's objects. Objects may be shared, and may even contain themselves.
pub(super) type Id = usize;

pub(super) enum Object<'a> {
    /// `None`, a truth value, bytes and the like, which say nothing about weights.
    Other,
    Integer(i64),
    Float(f64),
    Text(&'a str),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// Keys and values by turns.
    Dictionary(Vec<Id>),
    Name(Name),
    /// An entry of the archive, and the type of its elements.
    Storage(&'a str, Dtype),
    Tensor(Box<View<'a>>),
}

/// A tensor, as a window on a storage. The offset and the strides count elements.
pub(super) struct View<'a> {
    pub(super) storage: &'a str,
    pub(super) dtype: Dtype,
    pub(super) offset: usize,
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<usize>,
}

/// What a name that is allowed stands for.
#[derive(Clone, Copy)]
pub(super) enum Name {
    /// A type of element, or of storage.
    Type(Dtype),
    Dictionary,
    /// Makes a tensor of its storage's type.
    Tensor,
    /// Makes a tensor of the type in its seventh argument.
    TypedTensor,
    /// Makes a tensor with attributes, from one of the two above and its arguments.
    TensorWithAttributes,
    /// Makes what is, for our purpose, its first argument.
    Wrapper,
    /// Makes an [`Object::Other`].
    Other,
}

impl Name {
    fn of(module: &str, name: &str) -> Option<Self> {
        Some(match (module, name) {
            ("collections", "OrderedDict") => Self::Dictionary,
            ("torch._utils", "_rebuild_tensor_v2") => Self::Tensor,
            ("torch._utils", "_rebuild_tensor_v3") => Self::TypedTensor,
            ("torch._tensor", "_rebuild_from_type_v2") => Self::TensorWithAttributes,
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state")
            | ("torch", "Size")
            | ("builtins" | "__builtin__", "set") => Self::Wrapper,
            // Protocol 2 has no other way to write bytes than the first two.
            ("_codecs", "encode") | ("__builtin__", "bytes") | ("torch", "Tensor") => Self::Other,
            ("torch.storage", "UntypedStorage") => Self::Type(Dtype::U8),
            ("torch", _) => {
                let mut types = DTYPES.iter();
                Self::Type(types.find(|t| t.0 == name || t.1 == Some(name))?.2)
            }
            _ => return None,
        })
    }
}

/// The objects of the pickle `bytes`, and the one that was saved.
pub(super) fn parse<'a>(label: &str, bytes: &'a [u8]) -> Result<(Vec<Object<'a>>, Id)> {
    let mut machine = Machine {
        rest: bytes,
        ..Machine::default()
    };
    loop {
        let position = bytes.len() - machine.rest.len();
        if let [b'.', ..] = machine.rest
            && let Some(root) = machine.stack.pop()
        {
            return Ok((machine.objects, root));
        }
        let is_valid = machine.step().is_some();
        if let Some(name) = machine.refused {
            return Err(Error::unsupported(format!(
                "{label} is a pickle that names {name}, and only tensors and plain containers are \
                 read; if you trust it, load it in Python and save its state_dict alone"
            )));
        }
        if !is_valid {
            let reason = format!("its pickle is not one of plain tensors, at byte {position}");
            return Err(Error::damaged(label, reason));
        }
        let sizes = [
            machine.objects.len(),
            machine.stack.len(),
            machine.marks.len(),
        ];
        if sizes.iter().sum::<usize>() + machine.memo.len() > 2 * MAX_OBJECTS
            || machine.objects.len() > MAX_OBJECTS
        {
            return Err(Error::damaged(label, "its pickle has too many objects"));
        }
    }
}

/// Each method gives `None` if the pickle is not valid.
#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// The stack's heights at the start of each open list of items.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
    /// A name that is not allowed.
    refused: Option<String>,
}

impl<'a> Machine<'a> {
    /// Follows one instruction of protocols 2 to 5. The comments have its name in `pickletools`.
    fn step(&mut self) -> Option<()> {
        match self.take(1)?[0] {
            0x80 => self.take(1).map(drop), // PROTO
            0x95 => self.take(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len()); // MARK
                Some(())
            }
            b'q' => self.unsigned(1).and_then(|key| self.remember(key)), // BINPUT
            b'r' => self.unsigned(4).and_then(|key| self.remember(key)), // LONG_BINPUT
            0x94 => self.remember(self.memo.len()),                      // MEMOIZE
            b'h' => self.recall(1),                                      // BINGET
            b'j' => self.recall(4),                                      // LONG_BINGET
            b'a' => self.last(1).and_then(|items| self.extend(items)),   // APPEND
            b's' => self.last(2).and_then(|items| self.extend(items)),   // SETITEM
            // APPENDS, SETITEMS and ADDITEMS
            b'e' | b'u' | 0x90 => self.marked().and_then(|items| self.extend(items)),
            // BUILD sets attributes, such as the `_metadata` of a state_dict.
            b'b' => {
                self.stack.pop()?;
                matches!(self.objects[*self.stack.last()?], Object::Dictionary(_)).then_some(())
            }
            // REDUCE
            b'R' => {
                let [function, arguments] = self.last(2)?.try_into().ok()?;
                let result = self.call(function, arguments)?;
                self.stack.push(result);
                Some(())
            }
            code => {
                let object = self.literal(code)?;
                let id = self.add(object);
                self.stack.push(id);
                Some(())
            }
        }
    }

    /// Follows an instruction that makes a new object.
    fn literal(&mut self, code: u8) -> Option<Object<'a>> {
        Some(match code {
            b'N' | 0x88 | 0x89 => Object::Other, // NONE, NEWTRUE and NEWFALSE
            b'C' => self.counted(1).map(|_| Object::Other)?, // SHORT_BINBYTES
            b'B' => self.counted(4).map(|_| Object::Other)?, // BINBYTES
            b'K' => Object::Integer(self.unsigned(1)? as i64), // BININT1
            b'M' => Object::Integer(self.unsigned(2)? as i64), // BININT2
            b'J' => signed(self.take(4)?),       // BININT
            0x8a => signed(self.counted(1)?),    // LONG1
            b'G' => Object::Float(f64::from_be_bytes(self.take(8)?.try_into().ok()?)), // BINFLOAT
            0x8c => Object::Text(str::from_utf8(self.counted(1)?).ok()?), // SHORT_BINUNICODE
            b'X' => Object::Text(str::from_utf8(self.counted(4)?).ok()?), // BINUNICODE
            b'}' => Object::Dictionary(Vec::new()), // EMPTY_DICT
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()), // EMPTY_TUPLE, _LIST and _SET
            0x85..=0x87 => Object::Sequence(self.last(usize::from(code - 0x84))?), // TUPLE1 to 3
            b't' | 0x91 => Object::Sequence(self.marked()?), // TUPLE and FROZENSET
            // GLOBAL and INST, of which only the first is followed
            b'c' | b'i' => {
                let (module, name) = (self.line()?, self.line()?);
                self.name(module, name).filter(|_| code == b'c')?
            }
            // STACK_GLOBAL
            0x93 => {
                let [module, name] = self.last(2)?.try_into().ok()?;
                self.name(self.text(module)?, self.text(name)?)?
            }
            // BINPERSID, whose argument is ("storage", type, entry, device, length)
            b'Q' => {
                let arguments = self.stack.pop()?;
                let &[_, dtype, entry, _, _] = self.sequence(arguments)? else {
                    return None;
                };
                Object::Storage(self.text(entry)?, self.dtype(dtype)?)
            }
            _ => return None,
        })
    }

    fn name(&mut self, module: &str, name: &str) -> Option<Object<'a>> {
        let known = Name::of(module, name);
        if known.is_none() {
            self.refused = Some(excerpt(format_args!("{module}.{name}"), 120));
        }
        known.map(Object::Name)
    }

    /// What Python would get by calling `function`.
    fn call(&mut self, function: Id, arguments: Id) -> Option<Id> {
        let Object::Name(name) = self.objects[function] else {
            return None;
        };
        let object = match (name, self.sequence(arguments)?) {
            (Name::Wrapper, &[inner, ..]) => return Some(inner),
            (Name::Other, _) => Object::Other,
            (Name::Dictionary, []) => Object::Dictionary(Vec::new()),
            (Name::TensorWithAttributes, &[function, _, arguments, _]) => {
                self.tensor(function, arguments)?
            }
            _ => self.tensor(function, arguments)?,
        };
        Some(self.add(object))
    }

    fn tensor(&self, function: Id, arguments: Id) -> Option<Object<'a>> {
        // The two that are passed over concern gradients.
        let (&[storage, offset, shape, strides, _, _], rest) =
            self.sequence(arguments)?.split_first_chunk()?;
        let Object::Storage(storage, stored_type) = self.objects[storage] else {
            return None;
        };
        // One more argument would ask for the values to be negated or conjugated.
        let dtype = match (&self.objects[function], rest) {
            (Object::Name(Name::Tensor), []) => stored_type,
            (Object::Name(Name::TypedTensor), &[dtype]) => self.dtype(dtype)?,
            _ => return None,
        };
        let sizes = |id| -> Option<Vec<usize>> {
            let items = self.sequence(id).filter(|items| items.len() <= MAX_AXES)?;
            items.iter().map(|&item| self.size(item)).collect()
        };
        let view = View {
            storage,
            dtype,
            offset: self.size(offset)?,
            shape: sizes(shape)?,
            strides: sizes(strides)?,
        };
        (view.shape.len() == view.strides.len()).then(|| Object::Tensor(Box::new(view)))
    }

    fn add(&mut self, object: Object<'a>) -> Id {
        self.objects.push(object);
        self.objects.len() - 1
    }

    /// Adds `items` to the container on top of the stack.
    fn extend(&mut self, items: Vec<Id>) -> Option<()> {
        match &mut self.objects[*self.stack.last()?] {
            Object::Sequence(all) => all.extend(items),
            Object::Dictionary(all) if items.len().is_multiple_of(2) => all.extend(items),
            _ => return None,
        }
        Some(())
    }

    fn remember(&mut self, key: usize) -> Option<()> {
        self.memo.insert(key, *self.stack.last()?);
        Some(())
    }

    fn recall(&mut self, key_bytes: usize) -> Option<()> {
        let key = self.unsigned(key_bytes)?;
        self.stack.push(*self.memo.get(&key)?);
        Some(())
    }

    /// Takes the top `count` objects off the stack.
    fn last(&mut self, count: usize) -> Option<Vec<Id>> {
        let height = self.stack.len().checked_sub(count)?;
        Some(self.stack.drain(height..).collect())
    }

    /// Takes those above the latest mark.
    fn marked(&mut self) -> Option<Vec<Id>> {
        let height = self.marks.pop()?;
        self.last(self.stack.len().checked_sub(height)?)
    }

    fn sequence(&self, id: Id) -> Option<&[Id]> {
        match &self.objects[id] {
            Object::Sequence(items) => Some(items),
            _ => None,
        }
    }

    fn text(&self, id: Id) -> Option<&'a str> {
        match self.objects[id] {
            Object::Text(text) => Some(text),
            _ => None,
        }
    }

    fn size(&self, id: Id) -> Option<usize> {
        match self.objects[id] {
            Object::Integer(value) => value.try_into().ok(),
            _ => None,
        }
    }

    fn dtype(&self, id: Id) -> Option<Dtype> {
        match self.objects[id] {
            Object::Name(Name::Type(dtype)) => Some(dtype),
            _ => None,
        }
    }

    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..len)
    }

    fn unsigned(&mut self, len: usize) -> Option<usize> {
        let bytes = self.take(len)?.iter().rev();
        Some(bytes.fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    /// Bytes that follow their count.
    fn counted(&mut self, count_bytes: usize) -> Option<&'a [u8]> {
        let len = self.unsigned(count_bytes)?;
        self.take(len)
    }

    fn line(&mut self) -> Option<&'a str> {
        let len = self.rest.iter().position(|&byte| byte == b'\n')?;
        str::from_utf8(&self.take(len + 1)?[..len]).ok()
    }
}

/// A little-endian integer. One of over 64 bits, such as a seed, is no size.
fn signed(bytes: &[u8]) -> Object<'static> {
    if bytes.len() > size_of::<i64>() {
        return Object::Other;
    }
    let sign = -i64::from(bytes.last().is_some_and(|&byte| byte >= 0x80));
    let digits = bytes.iter().rev();
    Object::Integer(digits.fold(sign, |value, &byte| value << 8 | i64::from(byte)))
}

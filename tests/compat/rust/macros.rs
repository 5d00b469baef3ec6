//! Each kind of line in `released/rust.txt`, as the code of a user who relies on it.

/// Names that no other line covers: aliases, macros and second paths.
macro_rules! paths {
    ($($tree:tt)*) => { const _: () = { use $($tree)*; }; };
}

/// Constants, or functions, that have this type.
macro_rules! values {
    ($type:ty = $($value:path),*) => { $(const _: $type = $value;)* };
}

/// A type's traits.
macro_rules! implements {
    ($type:ty: $($bounds:tt)*) => { const _: () = { fn check() where $type: $($bounds)* {} }; };
}

/// A function or a method: `@const` or `@unsafe`, its generics in brackets, then its signature.
/// A function with that signature must be able to forward to it.
macro_rules! function {
    (
        $(@$qualifier:ident)? $([$($generics:tt)*])?
        $($path:ident)::+ ($($argument:ident: $type:ty),*) $(-> $result:ty)?
    ) => {
        const _: () = {
            $($qualifier)? fn check<$($($generics)*)?>($($argument: $type),*) $(-> $result)? {
                $($path)::+($($argument),*)
            }
        };
    };
}

/// A struct's public fields. Without `[..]` there may be no others, since users write literals.
macro_rules! fields {
    ($type:ty { $($field:tt: $kind:ty),* } $([$rest:tt])?) => {
        const _: () = {
            type Struct = $type;
            fn check(value: &Struct) {
                let Struct { $($field: _,)* $($rest)? } = value;
                $(let _: *const $kind = &raw const value.$field;)*
            }
        };
    };
}

/// An enum's variants, with their numbers or fields. Without `[_]` there may be no others, since
/// users match exhaustively.
macro_rules! variants {
    (
        $type:ty {
            $($variant:ident $(= $number:literal)? $({ $($field:tt: $kind:ty),* })? $([$rest:tt])?),*
        } $([$others:tt])?
    ) => {
        const _: () = {
            type Enum = $type;
            $($(assert!(Enum::$variant as i64 == $number);)?)*
            fn check(value: &Enum) {
                match value {
                    $(Enum::$variant { $($($field: _,)*)? $($rest)? } => {})*
                    $($others => {})?
                }
                $($($(if let Enum::$variant { $field: field, .. } = value {
                    let _: *const $kind = field;
                })*)?)*
            }
        };
    };
}

//! Bindings to FastRPC, QuRT and HAP that need no Hexagon SDK.

#![no_std]

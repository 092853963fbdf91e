#pragma once

/// Exports a function under NCCL's second name too, so that a profiler can take the first and call this one.
#define BRAID_PNCCL_ALIAS(function) extern "C" decltype(function) p##function __attribute__((alias(#function)))

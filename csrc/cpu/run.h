// The CPU back end. Plans are simplified and not empty.
#pragma once

#include "core/affine.h"
#include "core/attention.h"
#include "core/chain.h"
#include "core/choice.h"
#include "core/encoding.h"
#include "core/fused.h"
#include "core/product.h"
#include "core/tape.h"
#include "cpu/kernels.h"

namespace fusedops::cpu {

void run(const AffineProblem& problem);
void run(const ChainProblem& problem);
void run(const DynamicProblem& problem);
void run(const FusedProblem& problem);
void run(const Weight& weight);  // dequantizes it
void run(const RowLookup& lookup);
void run(const Product& product);
void run(const ProductGroup& group);
void run(const Encoding& encoding);
void run(const Attention& problem);
void run(const Truncation& problem);

template <class T, class... Kinds>
constexpr bool is_one_of = (std::is_same_v<T, Kinds> || ...);

// `run` for a later time. Whatever it needs is worked out now.
std::function<void()> for_tape(const FusedProblem& problem);
std::function<void()> for_tape(const auto& problem) {
  return [problem] { run(problem); };
}

// Runs the problem, and puts it on the current tape. A kind that is not listed cannot go there: it
// holds values that were read from tensors, and those would be stale in a later run.
template <class Problem>
void submit(const Problem& problem) {
  run(problem);
  if constexpr (is_one_of<Problem, FusedProblem, RowLookup, Product, ProductGroup, Attention>) {
    if (Tape* tape = Tape::current()) tape->add(for_tape(problem));
  } else {
    Tape::spoil_call();
  }
}

// Whether `run` takes the problem, and is the quickest way to its result.
inline bool takes(const RowLookup&) { return true; }
inline bool takes(const Attention& problem) { return !problem.rotation.half; }
bool takes(const Product& product);

// The number by which a fused function names an operation, or -1.
int find_operation(std::string_view name);

// One element, rounded as the kernels would round it.
double read_scalar(const std::byte* data, DType dtype, bool in_float64);

}  // namespace fusedops::cpu

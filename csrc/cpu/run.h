// The CPU back end. Plans are simplified and not empty.
#pragma once

#include "core/affine.h"
#include "core/attention.h"
#include "core/chain.h"
#include "core/encoding.h"
#include "core/fused.h"
#include "core/product.h"
#include "cpu/kernels.h"

namespace fusedops::cpu {

void run(const AffineProblem& problem);
void run(const ChainProblem& problem);
void run(const DynamicProblem& problem);
void run(const FusedProblem& problem);
void run(const Weight& weight);  // dequantizes it
void run(const RowLookup& lookup);
void run(const Product& product);
inline void run(const ProductGroup& group) {
  for (const Product& product : group) run(product);
}
void run(const Encoding& encoding);
void run(const Attention& problem);

// Whether `run` takes the problem, and is the quickest way to its result.
inline bool takes(const RowLookup&) { return true; }
inline bool takes(const Attention&) { return true; }
bool takes(const Product& product);

// The number by which a fused plan names an operation, or -1.
int find_operation(std::string_view name);

// One element, rounded as the kernels would round it.
double read_scalar(const std::byte* data, DType dtype, bool in_float64);

}  // namespace fusedops::cpu

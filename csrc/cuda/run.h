// The CUDA back end. Plans are simplified and not empty.
#pragma once

#include "core/affine.h"
#include "core/attention.h"
#include "core/chain.h"
#include "core/choice.h"
#include "core/encoding.h"
#include "core/fused.h"
#include "core/product.h"

namespace fusedops::cuda {

// False, with nothing written, if a kernel is neither in the wheel nor compilable.
bool run(const AffineProblem& problem, int device);
bool run(const ChainProblem& problem, int device);
bool run(const DynamicProblem& problem, int device);
bool run(const FusedProblem& problem, int device);
bool run(const Weight& weight, int device);  // dequantizes it
bool run(const RowLookup& lookup, int device);
bool run(const Requantization& problem, int device);
bool run(const Product& product, int device);
bool run(const ProductGroup& group, int device);
bool run(const ScalarProduct& problem, int device);
bool run(const Encoding& encoding, int device);
bool run(const Attention& problem, int device);
bool run(const ExpertChoice& problem, int device);
bool run(const Truncation& problem, int device);

// Whether `run` takes the problem, and is the quickest way to its result.
bool takes(const RowLookup& lookup, int device);
bool takes(const Requantization& problem, int device);
bool takes(const Product& product, int device);
bool takes(const ScalarProduct& problem, int device);
bool takes(const Attention& problem, int device);
bool takes(const ExpertChoice& problem, int device);

bool is_quicker_in_fp8(const Product& product, int device);

}  // namespace fusedops::cuda

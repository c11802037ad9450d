// Argument checks that every op shares. fusedops/_core/checks.py has the same messages for other
// devices.
#pragma once

#include "core/tensor.h"

namespace fusedops {

std::string names_of(DTypeSet dtypes);

void check_dtype(std::string_view argument, DType dtype, DTypeSet allowed);
void check_same_device(const Tensor& tensor, const Tensor& leader);

void check_contiguous(const Tensor& tensor);

// Refuses an `out` with two elements at one address.
void check_no_self_overlap(const Tensor& out);
void check_no_overlap(const Tensor& out, const Tensor& input);

}  // namespace fusedops

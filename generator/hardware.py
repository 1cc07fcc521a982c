"""CPU feature detection."""

from numpy._core._multiarray_umath import __cpu_features__


def has_bfloat16() -> bool:
    return bool(__cpu_features__.get("AVX512BF16"))

"""Every fact about an ATen operator that its schema and tags do not tell.

A fact is a set of operators: `node.op in table.RESHAPES`. An entry is `name.overload`, or a plain
`name` for all of that operator's overloads. A name that the installed torch lacks matches nothing.
"""

from collections.abc import Mapping
from typing import Any

from jaxtorch_prim._compat.torch_operators import OpOverload, schema


class Operators:
    """A set of overloads. With `values`, each group of names also maps to a value."""

    def __init__(self, *groups: "str | Operators", values: Mapping[str, Any] | None = None) -> None:
        self.entries: dict[str, Any] = {}
        # By an operator's id, since its own hash runs Python. Holding it keeps that id its own.
        self._answers: dict[int, tuple[OpOverload, Any]] = {}
        for names, value in [*((group, True) for group in groups), *(values or {}).items()]:
            entries = names.entries if isinstance(names, Operators) else names.split()
            self.entries.update(dict.fromkeys(entries, value))

    def __contains__(self, op: object) -> bool:
        answer = self._answers.get(id(op))
        return (self.get(op) if answer is None else answer[1]) is not None

    def get(self, op: object) -> Any:
        """Returns the operator's value, or None if it is not in the set."""
        if answer := self._answers.get(id(op)):
            return answer[1]
        if not isinstance(op, OpOverload):
            return None
        name = schema(op).name.removeprefix("aten::")
        overload = f"{name}.{schema(op).overload_name or 'default'}"
        value = self.entries.get(overload, self.entries.get(name))
        self._answers[id(op)] = op, value
        return value


def _with_backward(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


# Families of kernels.

# Whether these lead to an error depends on values, and code may catch it and take another way.
RAISES_FOR_VALUES = Operators(
    """_linalg_check_errors _assert_async cholesky cholesky_inverse _linalg_eigh
    _linalg_svd linalg_eig _linalg_eigvals linalg_lstsq linalg_pinv"""
)
RAISES_FOR_BAD_INPUT = Operators(
    """index index_select gather take embedding index_put index_put_ index_add index_add_ scatter
    scatter_ scatter_add scatter_add_ nll_loss_forward binary_cross_entropy multinomial floor_divide
    remainder fmod div.Tensor_mode"""
)
MATRIX_PRODUCTS = Operators("mm addmm addmm_ bmm baddbmm baddbmm_ addbmm addbmm_")
# Their last two arguments are the factors, one of which may be sparse. Any other is an addend.
SPARSE_PRODUCTS = Operators(
    "mm.default mv.default addmm.default addmv.default _sparse_addmm.default"
)
_SDPA = """_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable"""
FUSED_ATTENTION = Operators(_SDPA)
CPU_ATTENTION = Operators(_with_backward("_scaled_dot_product_flash_attention_for_cpu"))
_GPU_SDPA = """_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention"""
GPU_ATTENTION = Operators(_GPU_SDPA)
GPU_ATTENTION_BACKWARD = Operators(*(f"{name}_backward" for name in _GPU_SDPA.split()))
# It returns the seeds for its backward pass in host memory, although its fake kernel does not.
SEEDS_ON_HOST = Operators("_scaled_dot_product_efficient_attention")
# These are given their forward pass's seed, so they draw nothing although their tag says so.
ATTENTION_BACKWARD = Operators(
    *(f"{name}_backward" for name in _SDPA.split()),
    "_cudnn_attention_backward _efficient_attention_backward _flash_attention_backward",
)
ATTENTION = Operators(
    FUSED_ATTENTION,
    ATTENTION_BACKWARD,
    "_cudnn_attention_forward _efficient_attention_forward _flash_attention_forward",
    "_native_multi_head_attention",
)
CONVOLUTIONS = Operators(
    "convolution convolution_backward _convolution cudnn_convolution cudnn_convolution_transpose",
    "cudnn_convolution_relu cudnn_convolution_add_relu mkldnn_convolution",
)
RECURRENT_LAYERS = Operators(_with_backward("mkldnn_rnn_layer _cudnn_rnn"))
SLIDING_WINDOWS = Operators(
    CONVOLUTIONS,
    *(_with_backward(f"avg_pool{n}d max_pool{n}d_with_indices") for n in (2, 3)),
)
# How many of their first operands have a batch axis, as their first result has.
BATCHED_OPERANDS = Operators(values={"convolution.default": 1, "convolution_backward.default": 2})
# Their first argument is a matrix to factor or to solve with.
LINEAR_ALGEBRA = Operators(
    "_linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex _linalg_svd",
    "linalg_cholesky_ex linalg_eig linalg_eigvals linalg_householder_product linalg_inv_ex",
    "linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex",
    "linalg_lu_solve linalg_matrix_exp linalg_matrix_sqrth linalg_pinv linalg_polar linalg_qr",
    "linalg_solve_triangular cholesky cholesky_inverse geqrf",
)
# Each forward kernel hands statistics to its backward one.
NORMS = Operators(_with_backward("native_batch_norm native_layer_norm native_group_norm"))
DETERMINANTS = Operators("_linalg_det.default _linalg_slogdet.default")
# The last bit of an operand matters to them, or to their derivatives, which look for the extreme.
COMPARES_TENSORS = Operators(
    "eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor",
    "amax amin aminmax max.default min.default scatter_reduce index_reduce",
)
DIVISIONS = Operators("div floor_divide remainder fmod")
TRUE_DIVISIONS = Operators("div.Tensor div.Scalar div_.Tensor div_.Scalar")
INDEX_PUTS = Operators(
    "index_put index_put_ _index_put_impl _index_put_impl_ _unsafe_index_put",
    "_unsafe_masked_index_put_accumulate",
)
# Their result is their first argument, with one view of it replaced.
VIEW_SCATTERS = Operators("slice_scatter select_scatter diagonal_scatter as_strided_scatter")
_NEAREST = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d"""
_ANTIALIASED = "_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa"
_UPSAMPLING = f"""{_NEAREST} {_ANTIALIASED} upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d"""
UPSAMPLING_FORWARD = Operators(_UPSAMPLING, "_upsample_inter_area2d")
UPSAMPLING = Operators(UPSAMPLING_FORWARD, _with_backward(_UPSAMPLING))
NEAREST_UPSAMPLING = Operators(_with_backward(_NEAREST))
ANTIALIASED_UPSAMPLING = Operators(_with_backward(_ANTIALIASED))
# XLA's results can differ from libtorch's by more than rounding: in the order of ties, in the
# accuracy for extreme arguments, or in a gradient where PyTorch's is not the true one.
DIFFERS_IN_XLA = Operators(
    "topk kthvalue median.dim nanmedian.dim",
    "igamma igammac igamma_ igammac_ special_zeta polygamma polygamma_",
    *(f"{name}_backward" for name in _UPSAMPLING.split()),
    GPU_ATTENTION_BACKWARD,
)
# A tiny change to an operand near zero can make their result infinite or NaN. So can an overflow
# that libtorch avoids in a wider dtype.
POLES = Operators(
    "log log_ log2 log2_ log10 log10_ xlogy xlogy_ reciprocal reciprocal_ sqrt sqrt_ rsqrt rsqrt_",
    "div div_ addcdiv addcdiv_ pow pow_ std std_mean",
)
# Their last tensor operand is converted to their result's dtype.
CASTS = Operators("_to_copy.default copy.default copy_.default")

# Views, memory and writes.

IDENTITIES = Operators("detach detach_ alias")
COPIES = Operators("clone.default _to_copy.default")
# Views that fail on a layout that `reshape` would copy.
RESHAPES = Operators("view.default _unsafe_view.default")
SQUEEZES = Operators("squeeze unsqueeze")
TRANSPOSES = Operators("t transpose")
SPLITS = Operators("unbind split split_with_sizes unsafe_split unsafe_split_with_sizes")
# They change only the shape, the strides and the offset of their one tensor operand.
PLAIN_VIEWS = Operators(
    RESHAPES,
    TRANSPOSES,
    "squeeze unsqueeze permute expand select.int slice.Tensor alias unbind.int diagonal.default",
    "split.Tensor split_with_sizes unfold",
)
# What they show is not what their memory holds.
LAZY_VIEWS = Operators("_conj _neg_view")
# They read their operand's storage by explicit strides, so its layout is meaningful.
BY_STRIDES = Operators("as_strided as_strided_ as_strided_copy as_strided_scatter")
RESIZES = Operators("resize_ resize_as_ _resize_output_")
# Their results are views, although their schemas do not say so.
HIDDEN_VIEWS = Operators("unsafe_split unsafe_split_with_sizes")
# They update their running statistics when training, although their schemas do not say so.
HIDDEN_WRITES = Operators(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats",
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts",
)
# They resize the statistics that they are given, if those are empty. Their fakes do not.
GROWS_EMPTY_STATE = Operators("_fused_moving_avg_obs_fq_helper")
# Their fake kernels give the real ones' strides, whatever their operands' layouts.
KNOWN_STRIDES = Operators(MATRIX_PRODUCTS, ATTENTION, COPIES, HIDDEN_VIEWS)
# They take floats of several precisions in one call.
MIXES_DTYPES = Operators(ATTENTION, "copy copy_ cat", NORMS)
# Their results are made to be written to.
UNINITIALISED = Operators("empty.memory_format empty_strided.default empty_like.default")
# They read their operand's shape and dtype, never its values.
SHAPE_ONLY = Operators(
    "empty_like zeros_like ones_like full_like",
    "new_empty new_empty_strided new_zeros new_ones new_full",
)
RANDOM_LIKE = Operators("rand_like randn_like randint_like")
# Their results have the strides that `empty_like` would give.
DRAWS_IN_SAME_LAYOUT = Operators(RANDOM_LIKE, "native_dropout.default")
# The draws that `device_draws` has kernels for, and which one.
DRAWN_ON_DEVICE = Operators(
    values={
        "rand.default rand_like.default uniform_.default": "uniform",
        "randn.default randn_like.default normal_.default": "normal",
        "bernoulli.p bernoulli_.float": "bernoulli",
        "native_dropout.default": "dropout",
    }
)

# Sizes that depend on values.

_POINTWISE_LOSSES = "mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss"
# The number of rows in their results depends on their operands' values.
SELECTIONS = Operators(
    "nonzero.default repeat_interleave.Tensor bincount.default _unique.default _unique2.default",
    "unique_dim.default unique_consecutive.default unique_dim_consecutive.default",
)
ASKS_FOR_SIZES = Operators("size stride numel sym_size sym_stride sym_numel is_contiguous")
# They make a tensor from sizes and numbers alone.
FACTORIES = Operators("empty.memory_format empty_strided.default zeros ones full")
# They work along their `dim` or `dims`, and treat each position of the other axes alike and apart.
BY_DIM = Operators(
    "sum.dim_IntList mean.dim amax amin max.dim min.dim argmax argmin prod.dim_int any.dim",
    "any.dims",
    "all.dim all.dims var.correction std.correction var_mean.correction std_mean.correction",
    "logsumexp linalg_vector_norm count_nonzero nansum median.dim kthvalue topk sort linalg_cross",
    "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data",
    "cumsum cumsum_ cumprod logcumsumexp cummax cummin flip glu glu_backward cat stack",
    "slice select slice_backward select_backward slice_scatter select_scatter squeeze.dim",
    "squeeze.dims split split_with_sizes unbind unsafe_split unsafe_split_with_sizes",
    "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_",
)
# They work on so many of the last axes, and treat each position of the others alike and apart.
BY_LAST_AXES = Operators(
    values={
        "searchsorted.Tensor": 1,
        """bmm.default tril triu linalg_inv_ex.default linalg_cholesky_ex.default
        _linalg_det.default _linalg_eigh.default""": 2,
    }
)
# Their result is the same if elements are added that are zero in every operand.
ADDS_UP = Operators(
    "sum mean any count_nonzero nansum mm addmm mv dot index_add index_add_ scatter_add",
    "scatter_add_",
)
TAKES_INDICES = Operators(
    INDEX_PUTS,
    "index.Tensor index_select index_add index_add_ embedding gather",
    "scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_",
)
# Each element of their result is one of their first operand's.
REARRANGES = Operators(
    RESHAPES,
    SQUEEZES,
    TRANSPOSES,
    "clone permute expand select slice unbind index.Tensor index_select gather flip",
)
# In 16 bits, they take a scalar as float32.
SCALES = Operators("mul mul_ div div_")
# Each takes a `reduction` of terms that are computed element by element.
POINTWISE_LOSSES = Operators(
    *(f"{name}.default {name}_backward.default" for name in _POINTWISE_LOSSES.split()),
    "binary_cross_entropy_with_logits.default",
)
# They are pointwise, although no tag says so.
ELEMENTWISE = Operators(
    COPIES,
    IDENTITIES,
    LAZY_VIEWS,
    "copy copy_ fill fill_ zero zero_ masked_fill masked_fill_ where rsub floor_divide complex",
    "polar",
    "native_dropout_backward log_sigmoid_forward log_sigmoid_backward softplus_backward",
    "elu elu_ elu_backward leaky_relu leaky_relu_ leaky_relu_backward hardtanh hardtanh_",
    "hardtanh_backward gelu gelu_backward hardswish hardswish_backward mish_backward",
)
# Their results' sizes are among their operands' or their arguments, whatever those are.
KEEPS_SIZES = Operators(
    FACTORIES,
    BY_DIM,
    ELEMENTWISE,
    MATRIX_PRODUCTS,
    RESHAPES,
    TRANSPOSES,
    INDEX_PUTS,
    "permute unsqueeze expand index.Tensor index_select index_add index_add_ index_copy",
    "index_copy_",
    "embedding embedding_dense_backward mv dot sum.default mean.default max.default min.default",
    "any.default all.default native_layer_norm native_layer_norm_backward arange.default",
)

# Which results can go into memory that the kernel is given.

# One pass that reads each element before it writes it, so `out` may be an operand too.
ONE_PASS = Operators(
    "add sub mul div neg abs reciprocal sqrt rsqrt exp log sin cos erf relu leaky_relu",
    _with_backward("tanh sigmoid gelu silu"),
    "threshold_backward",
)
# Their `out` variants write in place, and their fake results have the real ones' shapes.
HAS_REAL_OUT = Operators(ONE_PASS, "mm addmm bmm baddbmm cat sum _softmax _log_softmax")
# Their `out` variants write in place too, if the results have the first operand's memory format.
OUT_IN_SAME_FORMAT = Operators(
    "native_batch_norm.default cudnn_batch_norm.default",
    "max_pool2d_with_indices.default avg_pool2d.default",
)
# Some other kernels hand an operand back, although their schemas and fakes say otherwise.
RETURNS_OWN_MEMORY = Operators(
    HAS_REAL_OUT,
    "clone",
    _with_backward("convolution native_batch_norm native_layer_norm native_group_norm"),
)

# Residuals.

# Their fake kernels cannot tell the size of some result, so a trace asks the real ones.
HAS_WORKSPACE = Operators(
    "cudnn_batch_norm.default _cudnn_rnn.default _cudnn_rnn_backward.default",
    "mkldnn_rnn_layer.default _embedding_bag.default",
)
# The flag that has them save tensors for a backward pass, and how many results come before those.
# cuDNN's recurrent kernel is never given dropout, which that flag would also turn on.
SAVES_ON_REQUEST = Operators(
    values={
        "_scaled_dot_product_efficient_attention": ("compute_log_sumexp", 1),
        "_scaled_dot_product_cudnn_attention": ("compute_log_sumexp", 1),
        "_cudnn_rnn.default": ("train", 3),
    }
)
# It returns its workspace only in grad mode.
NEEDS_GRAD_MODE = Operators("mkldnn_rnn_layer.default")
# It overwrites its forward pass's reserve, although its schema does not say so.
WRITES_WORKSPACE = Operators("_cudnn_rnn_backward.default")
# ATen's other operators with several results may return workspaces whose size a trace has wrong.
RESULTS_OF_KNOWN_SIZE = Operators(
    HAS_WORKSPACE,
    GPU_ATTENTION,
    "_thnn_fused_lstm_cell _thnn_fused_gru_cell",
    "native_layer_norm native_group_norm native_batch_norm _fused_rms_norm native_dropout",
    "_scaled_dot_product_flash_attention_for_cpu max_pool2d_with_indices max_pool3d_with_indices",
    "adaptive_max_pool2d adaptive_max_pool3d nll_loss_forward nll_loss2d_forward",
    "max min sort topk kthvalue median cummax cummin var_mean std_mean",
    "linalg_cholesky_ex linalg_inv_ex linalg_qr linalg_lu_factor_ex linalg_lu",
    "_linalg_eigh _linalg_svd _linalg_solve_ex _linalg_det _linalg_slogdet",
)
# They cannot compute into a residual, and running one again costs about what the copy would.
NORMS_BY_ROW = Operators("native_layer_norm _fused_rms_norm")
# Each costs about what writing a residual would.
CHEAP = Operators("_to_copy clone tril triu where masked_fill add sub mul neg")
# They may combine any element of one operand with any of another, so small operands are much work.
ALL_PAIRS = Operators(
    ATTENTION,
    CONVOLUTIONS,
    LINEAR_ALGEBRA,
    RECURRENT_LAYERS,
    "_cdist_forward _cdist_backward _pdist_forward _pdist_backward _euclidean_dist _trilinear",
    "_grouped_mm _int_mm _scaled_mm _weight_int4pack_mm_for_cpu _weight_int8pack_mm",
)

# Batching.

# Torch's rule differs from a loop over the rows. See `batch_rules` for faults with conditions.
BATCHES_WRONGLY = Operators("_cdist_backward linalg_lu_solve")
# They multiply a cotangent by a slope that is dear to compute.
SMOOTH_BACKWARD = Operators("gelu_backward.default silu_backward.default mish_backward.default")
# They take a tensor, an axis, and a vector of positions along it.
INDEXES_ALONG_DIM = Operators(
    "index_select.default index_add.default index_add_.default index_copy.default",
    "index_copy_.default",
)
# Linear in their one tensor operand.
LINEAR = Operators(
    "t.default transpose.int permute.default unsqueeze.default squeeze.dim select.int",
    "slice.Tensor select_backward.default slice_backward.default clone.default",
)

# Mixing the rows of a data-parallel batch.

# Beside reductions, these work along `dim` or `dims`. Sorting and indexing are left out: code that
# routes rows to experts uses them, and keeps its rows apart.
ALONG_DIM = Operators(
    "_softmax _safe_softmax _log_softmax flip roll cumsum cumprod logcumsumexp cummax cummin",
    "_fft_r2c _fft_c2c _fft_c2r",
)
# Which argument they work along, and which of its dimensions.
ALONG_FIXED_DIM = Operators(
    values={"mm bmm mv": (0, -1), "addmm baddbmm": (1, -1), "mkldnn_rnn_layer": (0, 0)}
)
# How many of the last dimensions their window covers.
POOLING = Operators(
    values={f"avg_pool{n}d max_pool{n}d max_pool{n}d_with_indices": n for n in (1, 2, 3)}
)
BATCH_NORMS = Operators(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit"
)
# They put rows side by side, and compute nothing with two of them.
JOINS = Operators(
    VIEW_SCATTERS,
    "stack cat scatter scatter_ scatter_add scatter_add_",
    "scatter_reduce scatter_reduce_ masked_scatter masked_scatter_",
)

# Indices.

# Their CUDA kernels assert nothing that a run on the CPU would find, so a trial spares them that
# run. They are the operators that are common or slow there, and that no tag shows to be safe.
TAKES_ANY_VALUES = Operators(
    MATRIX_PRODUCTS,
    ATTENTION,
    CONVOLUTIONS,
    NORMS,
    BATCH_NORMS,
    POOLING,
    UPSAMPLING,
    COPIES,
    RESHAPES,
    HIDDEN_VIEWS,
    VIEW_SCATTERS,
    SHAPE_ONLY,
    ALONG_DIM,
    "copy_ fill_ zero_ cat stack repeat constant_pad_nd tril triu masked_fill_ sort topk nonzero",
    "_local_scalar_dense equal native_dropout _fused_rms_norm _cudnn_rnn _cudnn_rnn_backward",
    "_transformer_encoder_layer_fwd",
    "_softmax_backward_data _log_softmax_backward_data _grouped_mm _int_mm _scaled_mm",
)
# Their caller has promised that every index is in range.
UNCHECKED_INDEX = Operators("_unsafe_index _unsafe_index_put")
# They raise on a negative index, which this argument holds.
NO_NEGATIVE_INDEX = Operators(
    values={
        "embedding embedding_dense_backward max_unpool2d max_unpool3d": "indices",
        "gather index_select index_add index_copy index_reduce": "index",
        "scatter scatter_add scatter_reduce": "index",
        "nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward": "target",
        "multi_margin_loss": "target",
    }
)

"""One test for each private part of torch that fzero uses, so a failure names what a new torch changed."""

import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

import fzero as fz
from fzero import _torch

SOURCE = Path(fz.__file__).parent
PRIVATE = re.compile(
    r"(torch|Tensor|dist|nn)(\.\w+)*\._[a-zA-Z]"
    r"|\._(parameters|buffers|version|schema|orig_mod|call_impl|compiled_call_impl|backward_hooks)\b"
)


def test_no_other_module_uses_torchs_private_api():
    found = [
        f"{path.relative_to(SOURCE)}: {line.strip()}"
        for path in SOURCE.rglob("*.py")
        for line in path.read_text().splitlines()
        if path.name != "_torch.py" and PRIVATE.search(re.sub(r"self\._\w+|_torch\.", "", line))
    ]
    assert not found


def test_shares_memory_sees_views_even_on_the_meta_device():
    for base in (torch.ones(4), torch.ones(4, device="meta")):
        assert _torch.shares_memory(base[2:], base) and not _torch.shares_memory(base.clone(), base)


def test_memory_users_counts_the_tensors_that_share_a_storage():
    base = torch.ones(4)
    others = [base[2:].data, base.view(torch.uint8)]
    assert _torch.memory_users(base) == 3
    others.clear()
    assert _torch.memory_users(base) == 1


def test_fused_meta_attention_is_one_operator_each_way_and_only_within_its_block():
    def operators():
        with type("Mode", (_torch.TorchDispatchMode,), {"__torch_dispatch__": record})():
            seen.clear()
            nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        return {_torch.FUSED_ATTENTION, _torch.FUSED_ATTENTION_BACKWARD} & set(seen)

    def record(mode, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **kwargs or {})

    x, seen = torch.ones(1, 2, 4, 8, device="meta", requires_grad=True), []
    with _torch.fused_meta_attention():
        assert len(operators()) == 2
    assert not operators()


def test_holders_grow_while_autograd_has_used_a_leaf():
    leaf = torch.ones(1, requires_grad=True)
    before, result = _torch.holders(leaf), leaf + 1
    assert _torch.holders(leaf) > before
    del result
    assert _torch.holders(leaf) == before


@pytest.mark.slow
def test_before_compiling_calls_back_once_for_each_trace():
    calls, function = [], torch.compile(lambda x: x + 1, backend="eager")
    with _torch.before_compiling(lambda: calls.append(None)):
        function(function(torch.ones(1)))
    function(torch.ones(1, 2))
    assert len(calls) == 1


def test_times_written_counts_writes_through_views_and_data_starts_again():
    base = torch.ones(4)
    base[1:].add_(1)
    assert (_torch.times_written(base), _torch.times_written(base.data)) == (1, 0)


def test_copy_on_write_parts_from_its_source_at_a_write():
    source = torch.ones(4)
    _torch.copy_on_write(source).add_(1)
    _torch.copy_on_write(source).numpy()[:] = 5
    assert source.eq(1).all()


def test_concatenate_flattens_tensors_of_any_shape():
    assert _torch.concatenate([torch.eye(2), torch.tensor(3.0)]).tolist() == [1, 0, 0, 1, 3]


def test_make_subclass_shares_memory_and_no_torch_function_gives_plain_results():
    kind, values = type("Plain", (Tensor,), {"__torch_function__": _torch.no_torch_function}), torch.ones(2)
    view = _torch.make_subclass(kind, values, True)
    assert view.requires_grad and view.data_ptr() == values.data_ptr() and type(view + 1) is Tensor


def test_as_parameter_marks_a_subclass_and_keeps_the_object():
    view = torch.ones(2).as_subclass(type("Plain", (Tensor,), {}))
    assert _torch.as_parameter(view) is view and isinstance(view, nn.Parameter)


def test_without_torch_function_passes_over_a_subclass():
    view = torch.ones(2).as_subclass(type("Wrapping", (Tensor,), {}))
    with _torch.without_torch_function():
        assert type(view + 1) is Tensor


def test_forbid_data_ptr_makes_cpp_raise_on_a_lazy_tensor():
    def pointer(params):
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):
            Tensor.data_ptr(params["w"][1:])  # as an extension does, it passes over the Python method
        return Tensor.data_ptr(fz.materialize(params["w"]))

    assert fz.evaluate(pointer, fz.init(fz.shard_optimizer(fz.zero(3)), {"w": torch.ones(4)})) > 0


def test_dispatch_modes_show_that_they_are_active():
    with type("Mode", (_torch.TorchDispatchMode,), {"__torch_dispatch__": lambda *args: None})():
        assert _torch.is_in_torch_dispatch_mode()
    assert not _torch.is_in_torch_dispatch_mode()


def test_written_arguments_reads_an_operators_schema():
    aten = torch.ops.aten
    assert isinstance(aten.add.out, _torch.Operator)
    found = [_torch.written_arguments(op) for op in (aten.add_.Tensor, aten.add.out, aten.view.default)]
    assert found == [{0: "self"}, {3: "out"}, {}]
    assert [_torch.is_mutating(op) for op in (aten.add.out, aten.view.default)] == [True, False]
    assert _torch.native(aten.add.Tensor)(torch.ones(()), torch.ones(()), alpha=2) == 3


def test_can_hook_saved_tensors_is_false_inside_other_hooks_and_torch_func():
    seen = [_torch.can_hook_saved_tensors()]
    with torch.autograd.graph.save_on_cpu():
        seen.append(_torch.can_hook_saved_tensors())
    torch.func.grad(lambda x: seen.append(_torch.can_hook_saved_tensors()) or x)(torch.ones(()))
    assert seen == [True, False, False]


def test_a_modules_own_tables_are_live():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    _torch.own_parameters(norm)["weight"] = _torch.own_buffers(norm)["running_mean"] = swapped = torch.ones(2)
    assert norm.weight is norm.running_mean is vars(norm)[_torch.PARAMETERS]["weight"] is swapped
    assert _torch.unsaved_buffers(norm) == {"cache"} and isinstance(norm, _torch.NormBase)


def test_wrap_call_runs_around_a_modules_hooks():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, output: output + 1)
    _torch.wrap_call(layer, lambda module, call, x: call(x) * 10)
    assert layer(1) == 20


def test_refresh_rnn_lets_go_of_weights_that_were_swapped_out():
    rnn = nn.RNN(2, 2)
    _torch.own_parameters(rnn)["weight_ih_l0"] = swapped = torch.ones(2, 2)
    _torch.refresh_rnn(rnn)
    assert any(weight is swapped for weight in rnn._flat_weights)


def test_compiled_modules_and_functions_are_recognised_and_untraced_hides_from_them():
    layer, other = nn.Identity(), nn.Tanh()
    wrapper = torch.compile(layer, backend="eager")
    assert _torch.compiled_inner(wrapper) is layer and _torch.compiled_inner(layer) is None
    assert _torch.compiled_inner(_torch.compile_like(wrapper, other)) is other
    hidden = _torch.untraced(lambda: torch.compiler.is_compiling())
    compiled = torch.compile(lambda: (torch.compiler.is_compiling(), hidden()), backend="eager")
    assert _torch.is_compiled_function(compiled) and not _torch.is_compiled_function(hidden)
    assert compiled() == (True, False)


def test_never_compiled_hides_a_hook_and_all_that_it_calls():
    def double(x):
        seen.append(torch.compiler.is_compiling())
        return 2 * x

    seen, hook = [], _torch.never_compiled(lambda x: double(x))
    for function in (hook, double):
        torch.compile(function, backend="eager")(torch.ones(1))
    assert seen == [False, True]


def test_gradient_hooks_are_the_tables_that_later_hooks_enter():
    weight = torch.ones(2, requires_grad=True)
    before, after = _torch.gradient_hooks(weight)
    weight.register_hook(torch.neg), weight.register_post_accumulate_grad_hook(idle := lambda _: None)
    weight.sum().backward()
    assert [*before.values(), *after.values()] == [torch.neg, idle] and weight.grad.eq(-1).all()


def test_a_hook_on_one_tensor_enters_the_tables_that_it_shares_with_a_frozen_one():
    frozen, other = nn.Parameter(torch.ones(2), False), nn.Parameter(torch.ones(2))
    before, _ = _torch.gradient_hooks(frozen)
    _torch.share_gradient_hooks(frozen, other)
    other.register_hook(torch.neg)
    other.sum().backward()
    assert list(before.values()) == [torch.neg] and other.grad.eq(-1).all()


def test_has_own_operators_passes_over_subclasses_that_only_mark():
    marks = [Tensor, nn.Parameter, type("A", (nn.Parameter,), {}), type("B", (Tensor,), {})]
    own = [type("C", (Tensor,), {name: print}) for name in ("__torch_function__", "__torch_dispatch__")]
    assert [_torch.has_own_operators(kind) for kind in marks + own] == [False] * 4 + [True] * 2


def test_add_input_hook_runs_last_and_sees_keywords():
    layer = nn.Identity()
    layer.register_forward_pre_hook(
        lambda module, args, kwargs: ((), {"input": args[0] + 1}), with_kwargs=True
    )
    _torch.add_input_hook(layer, lambda module, args, kwargs: ((kwargs["input"] * 10,), {}))
    assert layer(1) == 20


def test_a_modules_other_tables_have_their_names():
    model = nn.Sequential(nn.RNN(1, 1))
    model.register_state_dict_post_hook(lambda *_: None)
    assert (
        _torch.own_modules(model) is vars(model)[_torch.MODULES] and len(_torch.state_dict_hooks(model)) == 1
    )
    assert _torch.own_buffers(model) is vars(model)[_torch.BUFFERS]
    assert _torch.IDLE_TABLES.issubset(vars(model[0]))
    assert _torch.IDLE_TABLES.isdisjoint(["_forward_hooks", "_forward_pre_hooks", "_backward_hooks"])


def check_process_groups():
    group = dist.new_group()
    before = _torch.collectives_started(skip={dist.group.WORLD})
    dist.all_reduce(torch.ones(1), group=group)
    assert _torch.collectives_started(skip={dist.group.WORLD})[group] == before[group] + 1
    assert dist.group.WORLD not in before
    _torch.abort_group(group)
    assert callable(dist.distributed_c10d._abort_process_group)


def test_a_block_is_named_only_while_the_profiler_runs():
    assert _torch.profiled("a") is _torch.profiled("b")
    with torch.profiler.profile() as profile, _torch.profiled("a"):
        pass
    assert "fzero::a" in [event.name for event in profile.events()]


def check_lazy_gloo():
    store = dist.PrefixStore("lazy", dist.group.WORLD.get_group_store())
    rank, value = fz.rank(), torch.tensor([fz.rank()])
    backend = _torch.lazy_gloo(store, rank, 1000, timedelta(seconds=10))  # of which two exist
    (backend.send if rank else backend.recv)([value], 1 - rank, 0).wait()
    dist.barrier()
    return value.item()


def test_a_lazy_gloo_backend_connects_only_the_ranks_that_talk(ranks):
    assert ranks(2, check_lazy_gloo) == [1, 1]


def test_process_groups_count_their_collectives_and_can_be_aborted(ranks):
    ranks(2, check_process_groups)


@pytest.mark.parametrize("with_keys", [False, True])
def test_torch_node_opens_and_builds_a_type_that_is_registered_with_torch(with_keys):
    pytree, kind = torch.utils._pytree, type("Box", (list,), {})
    assert _torch.torch_node(kind) is None
    keys = [pytree.GetAttrKey("a"), pytree.MappingKey("b"), pytree.SequenceKey(2)]
    pytree.register_pytree_node(
        kind,
        lambda box: (list(box), "context"),
        lambda children, context: kind([*children, context]),
        flatten_with_keys_fn=(lambda box: (list(zip(keys, box, strict=True)), "context"))
        if with_keys
        else None,
    )
    flatten, build = _torch.torch_node(kind)
    assert flatten(kind([4, 5, 6])) == ([4, 5, 6], "context", ["a", "b", 2])[: 2 + with_keys]
    assert build("context", (7,)) == [7, "context"]


def test_forward_hooks_are_a_modules_own_tables():
    layer = nn.Identity()
    layer.register_forward_pre_hook(print), layer.register_forward_hook(repr)
    assert [list(table.values()) for table in _torch.forward_hooks(layer)] == [[print], [repr]]


def test_an_operator_names_its_arguments_and_a_number_is_read_by_one():
    assert _torch.argument_defaults(torch.ops.aten.cat.default) == {"tensors": None, "dim": 0}
    assert _torch.READ_NUMBER(torch.tensor(3)) == 3

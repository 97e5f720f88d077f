"""Lets SGLang run where its compiled kernels are not installed. Import it before SGLang.

As a program, it is `python -m sglang.launch_server`. SGLang's child processes import it again.
"""

import ctypes
import importlib.abc
import importlib.machinery
import sys
from unittest import mock

import torch
import transformers

_ABSENT = ("torchvision", "sgl_kernel", "soundfile")
_KERNELS = {}


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """SGLang imports these at the top, for images, for sound and for kernels."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _ABSENT or name.endswith(".exact_gpu_image_preprocess"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        kernels = _KERNELS if spec.name.startswith("sgl_kernel") else {}
        return mock.MagicMock(__spec__=spec, __path__=[], __name__=spec.name, **kernels)

    def exec_module(self, module):
        pass


def _kernel(function):
    """One that speculative decoding needs, in plain Python."""
    _KERNELS[function.__name__] = function
    return function


@_kernel
def reconstruct_indices_from_tree_mask(mask, lengths, positions, index, child, sibling, rows, n):
    ancestors = mask.view(rows, n, n).tril(-1)
    positions.copy_((ancestors.sum(2) + lengths[:, None]).flatten())
    index.copy_(torch.arange(rows * n).view(rows, n))
    child.fill_(-1)
    sibling.fill_(-1)
    for row in range(rows):
        for node in range(n - 1, 0, -1):
            parent = ancestors[row, node].nonzero().max()
            sibling[row, node] = child[row, parent]
            child[row, parent] = node


@_kernel
def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, **tree):
    for row, wanted in enumerate(tree["target_predict"]):
        node, depth = 0, 0
        while node != -1:
            place = accept_index[row, depth] = tree["retrive_index"][row, node]
            token = predicts[place] = wanted[node]
            node, depth = tree["retrive_next_token"][row, node], depth + 1
            while node != -1 and candidates[row, node] != token:
                node = tree["retrive_next_sibling"][row, node]
        accept_token_num[row] = depth - 1


@_kernel
def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, _):
    found = torch.cat([table[row, a:b] for row, a, b in zip(rows, starts, ends, strict=True)])
    slots[: len(found)] = found


@_kernel
def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _):
    for row, start, end in zip(rows, starts, ends, strict=True):
        table[row, start:end], slots = slots[: end - start], slots[end - start :]


@_kernel
def fill_accept_out_cache_loc_cpu(accept_index, slots, accepted):
    found = slots[accept_index[accept_index >= 0]]
    accepted[: len(found)] = found


@_kernel
def copy_all_layer_kv_cache_cpu(buffers, sizes, targets, sources):
    moves = [(t, s) for t, s in zip(targets.tolist(), sources.tolist(), strict=True) if t != s]
    for start, size in zip(buffers.tolist(), sizes.tolist(), strict=True):
        for target, source in moves:
            ctypes.memmove(start + target * size, start + source * size, size)


def _attend_to_drafts():
    """SGLang's attention in plain torch cannot verify drafts. That for AMX is compiled."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend

    begin, extend = Backend.init_forward_metadata, Backend._run_sdpa_forward_extend

    def note_the_drafts(self, batch):
        self.drafts = batch.spec_info if batch.forward_mode.is_target_verify() else None
        begin(self, batch)

    def attend(self, query, output, keys, values, table, rows, lengths, *others, **options):
        if self.drafts is None:
            return extend(
                self, query, output, keys, values, table, rows, lengths, *others, **options
            )
        n = self.drafts.draft_token_num
        for i, tree in enumerate(self.drafts.custom_mask.view(-1, n, n)):
            slots, own = table[rows[i], : lengths[i] + n], slice(i * n, (i + 1) * n)
            output[own] = torch.nn.functional.scaled_dot_product_attention(
                *(part.transpose(0, 1)[None] for part in (query[own], keys[slots], values[slots])),
                attn_mask=torch.cat([tree.new_ones(n, int(lengths[i])), tree], 1),
                scale=options["scaling"],
                enable_gqa=options["enable_gqa"],
            )[0].transpose(0, 1)
        return output

    Backend.init_forward_metadata, Backend._run_sdpa_forward_extend = note_the_drafts, attend


# transformers remembers the answer, and so does not take the stand-in for the real one.
assert not transformers.utils.is_torchvision_available()
sys.meta_path.insert(0, _Absent())

if __name__ in ("__main__", "__mp_main__"):
    _attend_to_drafts()

if __name__ == "__main__":
    from sglang import launch_server

    launch_server.load_plugins()
    launch_server.run_server(launch_server.prepare_server_args(sys.argv[1:]))

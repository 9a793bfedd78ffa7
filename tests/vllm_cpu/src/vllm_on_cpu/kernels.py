"""The kernels of vllm._cpu_ops in plain torch, without speculative decoding.

`slots` maps each request of the batch to its row in the runner's tables, and `starts` bounds its tokens.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops


def _requests(slots, starts):
    bounds = starts.tolist()
    return [(slot, slice(bounds[index], bounds[index + 1])) for index, slot in enumerate(slots.tolist())]


def _positions(span, computed):
    return torch.arange(span.stop - span.start) + computed


def gather_block_table_cpu(table, output, slots, num_blocks, _padded):
    for index, slot in enumerate(slots.tolist()):
        output[index, : num_blocks[slot]] = table[slot, : num_blocks[slot]]


def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, block_size, enabled, padding):
    mapping.fill_(padding)
    if enabled:
        for slot, span in _requests(slots, starts):
            mapping[span] = table[slot, positions[span] // block_size] * block_size + positions[span] % block_size


def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, tokens, prefill_lengths, computed):
    for slot, span in _requests(slots, starts):
        if computed[slot] < prefill_lengths[slot]:
            positions = _positions(span, computed[slot])
            input_ids[span] = tokens[slot, positions]
            following = positions[-1] + 1
            next_tokens[..., slot] = tokens[slot, following] if following < prefill_lengths[slot] else 0


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for index, (slot, span) in enumerate(_requests(slots, starts)):
        positions[span] = _positions(span, computed[slot])
        lengths[index] = computed[slot] + span.stop - span.start


def prepare_mrope_positions_cpu(positions, of_prefill, offsets, slots, starts, prefill_lengths, computed):
    axes = len(positions)
    for slot, span in _requests(slots, starts):
        plain = _positions(span, computed[slot])
        in_prefill = computed[slot] < prefill_lengths[slot]
        positions[:, span] = (
            of_prefill[axes * slot : axes * (slot + 1), plain] if in_prefill else plain + offsets[slot]
        )


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, starts, lengths, prefill_lengths, *_):
    for index, (slot, span) in enumerate(_requests(slots, starts)):
        if lengths[index] > prefill_lengths[slot]:
            input_ids[span.stop - 1] = int(last_sampled[slot])
    return starts[1 : len(slots) + 1].long() - 1


def post_update_cpu(slots, computed, last_sampled, counts, sampled, num_sampled, rejected, starts, tokens, totals):
    for index, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[index, : num_sampled[index]].tolist():
            last_sampled[slot] = tokens[slot, totals[slot]] = token
            totals[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        computed[slot] += (0 if starts is None else starts[index + 1] - starts[index]) - rejected[index]


def apply_logit_bias_cpu(
    logits,
    slots,
    positions,
    num_allowed,
    _allowed,
    num_biased,
    biased,
    biases,
    min_lengths,
    num_stops,
    _,
    stops,
    __,
):
    for index, slot in enumerate(slots.tolist()):
        assert not num_allowed[slot]
        logits[index, biased[slot, : num_biased[slot]].long()] += biases[slot, : num_biased[slot]]
        if positions[index] + 1 < min_lengths[slot]:
            logits[index, stops[slot, : num_stops[slot]].long()] = -torch.inf


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    chosen = logits.argmax(-1)
    for index, slot in enumerate(slots.tolist()):
        if temperatures[slot] > 0:
            stream = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[index]))))
            scaled = logits[index].float() / (temperatures[slot] if apply_temperature else 1)
            chosen[index] = torch.multinomial(scaled.softmax(-1), 1, generator=stream)
    return chosen


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, mapping, _isa, **_):
    real, block_size = (mapping >= 0).nonzero()[:, 0], key_cache.shape[2]
    blocks, offsets = mapping[real] // block_size, mapping[real] % block_size
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = keys[real], values[real]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    assert options["causal"] and not options["softcap"]
    for index, span in _requests(torch.arange(len(query_start_loc) - 1), query_start_loc):
        length, new = int(seq_lens[index]), span.stop - span.start
        blocks = options["block_table"][index, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache)
        )
        visible = torch.ones(new, length, dtype=torch.bool).tril(length - new)
        if options["sliding_window"] > 0:
            visible = visible.triu(length - new - options["sliding_window"] + 1)
        output[span] = scaled_dot_product_attention(
            query[span].transpose(0, 1), keys, values, visible, scale=options["scale"], enable_gqa=True
        ).transpose(0, 1)


def install():
    for name, kernel in globals().items():
        if "cpu" in name and not name.startswith("_"):
            setattr(_cpu_ops, name, kernel)

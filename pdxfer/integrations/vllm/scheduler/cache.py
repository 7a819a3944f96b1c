"""Decides what is looked up in the tiered cache, loaded from it and saved to it."""

import math
import secrets
from collections import Counter
from dataclasses import dataclass, field

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from pdxfer.integrations.vllm import commands, outcomes
from pdxfer.integrations.vllm.commands import Found, Prompt, Received, Saved
from pdxfer.integrations.vllm.groups import GroupIds
from pdxfer.integrations.vllm.identity import adapter_digest
from pdxfer.integrations.vllm.internals import (
    compute_instead,
    describe_blocks,
    longest_local_hit,
    reads_external_kv,
)
from pdxfer.integrations.vllm.params import prompt_of
from pdxfer.integrations.vllm.scheduler.context import Context


@dataclass
class _Entry:
    """What the cache knows of one request."""

    request: Request
    adapter: str | None
    may_load: bool
    lookup: int | None = None
    """The number of the Lookup whose answers are in `found`."""
    found: list[Found] = field(default_factory=list)
    local_tokens: int = 0
    is_loading: bool = False
    fell_short: bool = False
    """Whether some rank has loaded less than its lookup found."""
    has_run: bool = False
    """Until it has run, vLLM's count of computed tokens includes those that are only promised."""
    has_saved_prompt: bool = False


class CachedRequests:
    """Looks up each new request, has its hit loaded, and has it saved when it ends."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._entries: dict[str, _Entry] = {}
        # How many ranks have ended each save, by its number.
        self._saved = Counter[int]()
        # A draft's last row in a page depends on this many tokens after the page.
        self._lookahead: int = context.config.num_prefill_lookahead_tokens

    def admit(self, request: Request) -> None:
        lora, adapter = request.lora_request, None
        if self._context.settings.cache is None:
            return
        if lora and self._context.settings.adopts:
            adapter = repr((lora.lora_name, lora.lora_path))  # as pdxfer 0.1.0 keyed it
        elif lora:
            if not (digest := adapter_digest(lora)):
                return  # Nothing would tell its pages from those of other weights.
            adapter = repr((lora.lora_name, digest))
        self._entries[request.request_id] = _Entry(request, adapter, reads_external_kv(request))

    def may_load(self, request: Request) -> bool:
        entry = self._entries.get(request.request_id)
        return bool(entry and entry.may_load and request.num_tokens > self._context.page_tokens)

    def count_external(self, request: Request, local_tokens: int) -> int | None:
        """The tokens that the workers will load, or None while that is not known."""
        context, entry = self._context, self._entries.get(request.request_id)
        if not entry:
            return 0
        entry.local_tokens, entry.has_run = local_tokens, False
        reusable = int(request.num_tokens) - 1  # The last token is computed, for its logits.
        # With windows or states, a hit ends wherever a save did, and not only at a page's end.
        in_whole_pages = reusable - reusable % context.page_tokens
        longest = in_whole_pages if context.keeps_all_tokens else reusable
        if not self.may_load(request) or longest <= local_tokens:
            return 0
        if entry.lookup is None:
            entry.lookup, entry.found = next(context.numbers), []
            prompt = self._prompt(entry, reusable)
            context.command(request, commands.Lookup(entry.lookup, prompt, local_tokens))
        if len(entry.found) < context.ranks:
            return None
        return max(min(found.tokens for found in entry.found) - local_tokens, 0)

    def storage_tokens(self, request: Request) -> int:
        """How many of the last tokens of its hit came from storage, on the rank with the most."""
        return max(found.storage_tokens for found in self._entries[request.request_id].found)

    def before_transfer(self, request: Request, tokens: int) -> Prompt | None:
        """The prompt of which decode loads what it has, so that prefill sends only the rest.

        Windows and states are of use only at the very end, so such a model asks for everything.
        """
        entry = self._entries.get(request.request_id)
        return self._prompt(entry, tokens) if entry and self._context.keeps_all_tokens else None

    def on_blocks(self, request: Request, external_tokens: int) -> None:
        if not (entry := self._entries.get(request.request_id)):
            return
        entry.lookup = None
        if external_tokens:
            start, end = entry.local_tokens, entry.local_tokens + external_tokens
            block_ids = self._context.block_ids(request, end)
            fill = commands.Fill(block_ids, start, end, self._prompt(entry, end))
            self._context.command(request, fill)
            entry.is_loading = True

    def on_step(self, step: SchedulerOutput) -> None:
        for request_id, scheduled in step.num_scheduled_tokens.items():
            if entry := self._entries.get(request_id):
                entry.has_run, request = True, entry.request
                ends_prompt = request.num_computed_tokens + scheduled >= request.num_prompt_tokens
                if ends_prompt and not entry.has_saved_prompt:
                    entry.has_saved_prompt = True
                    self._save_boundaries(entry)

    def on_found(self, request_id: str, found: Found) -> None:
        if (entry := self._entries.get(request_id)) and entry.lookup == found.number:
            entry.found.append(found)

    def on_received(self, request_id: str, end: Received) -> None:
        if (entry := self._entries.get(request_id)) and entry.is_loading:
            entry.fell_short |= end.outcome != outcomes.DONE

    def on_filled(self, request_id: str) -> None:
        if (entry := self._entries.get(request_id)) and entry.is_loading:
            entry.is_loading = False
            if entry.fell_short:
                compute_instead(entry.request, self._context.manager)
                entry.may_load = False

    def on_saved(self, saved: Saved) -> None:
        self._saved[saved.number] += 1
        if self._saved[saved.number] == self._context.ranks:
            del self._saved[saved.number]
            self._context.release(saved.number)

    def finish(self, request: Request) -> None:
        if not (entry := self._entries.pop(request.request_id, None)):
            return
        if entry.is_loading:
            self._context.command(request, commands.Cancel())
        elif entry.has_run and (tokens := self._final_tokens(request)):
            self._save(entry, tokens, self._context.block_ids(request, tokens))

    def reset(self) -> None:
        if self._context.settings.cache is not None:
            self._context.commands.append(("", commands.Reset(secrets.token_hex(16))))
            for entry in self._entries.values():
                entry.lookup = None

    def _final_tokens(self, request: Request) -> int:
        """For how many tokens the blocks of a request that has ended are right, or 0."""
        groups, computed = self._context.groups, int(request.num_computed_tokens)
        if not all(group.is_cached for group in groups):
            return 0
        if any(group.is_state for group in groups):
            # A state takes in the step that is still running too, and cannot be wound back past
            # drafts that were not verified.
            speculates = self._context.config.num_speculative_tokens
            known = request.num_prompt_tokens if speculates else request.num_tokens
            return computed if computed <= known else 0
        # Tokens of a step that is still running, and drafts, count as computed too early.
        computed -= request.num_in_flight_tokens
        return max(min(computed, request.num_tokens - bool(request.num_output_tokens)), 0)

    def _save_boundaries(self, entry: _Entry) -> None:
        """Saves the windows and states that vLLM itself keeps for later requests.

        Those are at the prompt's last boundary, and where it parts from an earlier prompt. By the
        end of the request they may be gone.
        """
        context, request = self._context, entry.request
        if context.keeps_all_tokens:
            return
        # A state in mid-block may be one that a running request is about to overwrite.
        step = math.lcm(*(group.block_size for group in context.groups if group.kind == "state"))
        saved = {0}
        for limit in (request.shared_prefix_boundary, request.num_prompt_tokens - 1):
            by_group, tokens = longest_local_hit(request, limit - limit % step, context.manager)
            if tokens not in saved and not tokens % step:
                saved.add(tokens)
                self._save(entry, tokens, context.ids_for(by_group, tokens))

    def _save(self, entry: _Entry, tokens: int, block_ids: GroupIds) -> None:
        context = self._context
        if tokens >= context.page_tokens:
            number = next(context.numbers)
            context.hold(number, block_ids)
            save = commands.Save(number, self._prompt(entry, tokens), block_ids)
            context.command(entry.request, save)

    def _prompt(self, entry: _Entry, tokens: int) -> Prompt:
        context, request = self._context, entry.request
        prompt, page = prompt_of(request, tokens, entry.adapter), context.page_tokens
        if self._lookahead:  # Each page is then keyed by the tokens that follow it too.
            for end in range(page, tokens + 1, page):
                following = list(request.all_token_ids[end : end + self._lookahead])
                prompt.content[end - 1] = repr((prompt.content.get(end - 1), following))
        full = next((group for group in context.groups if group.kind == "full"), None)
        if not context.settings.events or not full:
            return prompt
        size = full.block_size * full.context_ranks
        blocks = describe_blocks(request, tokens, full.number, size, context.manager)
        return prompt._replace(blocks=blocks)

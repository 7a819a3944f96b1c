"""Receives prompts' caches from model_prefill.py, and generates the answers."""

import torch
from common import flags, positive, run
from transformers import AutoModelForCausalLM, AutoTokenizer

import pdxfer
from pdxfer.integrations.transformers import ResumedCache, spec_of


async def main(args):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device)
    # Prefill's blocks have another size and layout.
    pool = pdxfer.KVPool(spec_of(model, block_size=64, layout="NHD"), 128, device=args.device)
    async with pdxfer.Decode(
        pool, args.address, key_file=args.key_file, insecure=args.insecure
    ) as decode:
        print(f"Listening on {decode.address}", flush=True)
        for _ in range(args.rounds):
            async with await decode.accept() as incoming:
                cache = await ResumedCache.receive(model, pool, incoming)
            # The cache covers the prompt, so the model runs only on what follows it.
            tokens = [*incoming.metadata["prompt"], incoming.result["token"]]
            ids = torch.tensor([tokens], device=args.device)
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=args.max_new_tokens,
                do_sample=False,
                **cache.kwargs,
            )
            print(tokenizer.decode(output[0], skip_special_tokens=True), flush=True)


if __name__ == "__main__":
    parser = flags(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="to load")
    parser.add_argument("--max-new-tokens", type=positive, default=32, help="after prefill's one")
    parser.add_argument("--rounds", type=positive, default=1, help="prompts to answer")
    run(main(parser.parse_args()))

"""Runs a model on a prompt, and sends each layer to model_decode.py during the forward pass."""

import uuid

import torch
from common import flags, run
from transformers import AutoModelForCausalLM, AutoTokenizer

import pdxfer
from pdxfer.integrations.transformers import SendingCache, spec_of


async def main(args):
    prompt = AutoTokenizer.from_pretrained(args.model).encode(args.prompt)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device)
    pool = pdxfer.KVPool(spec_of(model, block_size=16, layout="HND"), 512, device=args.device)
    async with pdxfer.Prefill(pool, key_file=args.key_file, insecure=args.insecure) as prefill:
        block_ids = pool.alloc(pool.spec.blocks_for(len(prompt)))
        async with prefill.send(
            uuid.uuid4().hex, block_ids, len(prompt), to=[args.address], metadata={"prompt": prompt}
        ) as out:
            cache = SendingCache(model, pool, block_ids, out)
            with torch.inference_mode():
                logits = model(torch.tensor([prompt], device=args.device), **cache.kwargs).logits
            out.set_result({"token": int(logits[0, -1].argmax())})
        pool.free(block_ids)
        print(f"{len(prompt)} tokens: {out.stats.bytes:,} bytes by {', '.join(out.stats.lanes)}")


if __name__ == "__main__":
    parser = flags(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="to load")
    parser.add_argument("--prompt", default="The sky is blue because", help="the text to continue")
    run(main(parser.parse_args()))

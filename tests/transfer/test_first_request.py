import asyncio

import pdxfer


async def test_a_layer_awaited_before_the_handshake_returns_before_the_rest_is_sent():
    spec = pdxfer.KVSpec("m", layers=2, kv_heads=1, head_dim=8)
    source, target = pdxfer.KVPool(spec, 1), pdxfer.KVPool(spec, 1)
    source.layer(0)["k"].fill_(7)
    async with pdxfer.Decode(target, timeout=600) as decode, pdxfer.Prefill(source) as prefill:
        incoming = decode.expect("r", [0], 16)
        async with prefill.send("r", [0], 16, to=decode.address) as out:
            out.layer(0)
            # From outside, since at its own deadline layer() looks again and hides a lost wake-up.
            await asyncio.wait_for(incoming.layer(0), 20)
            assert (target.layer(0)["k"] == 7).all()
            out.layer(1)
        await incoming.done()

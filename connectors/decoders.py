"""Each vendor's decoder, for live feeds and recordings alike."""

from warptape.stream.edges import Scanner
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects


def open_decoder(vendor: str, instruments: Instruments, rejects: Rejects) -> Scanner:
    """Only that vendor's is imported, so that the other's kernels are not loaded."""
    if vendor == "polygon":
        from warptape.connectors.polygon.decoder import PolygonDecoder

        return PolygonDecoder(instruments, rejects)
    from warptape.connectors.coinbase.decoder import CoinbaseDecoder

    return CoinbaseDecoder(instruments, rejects)

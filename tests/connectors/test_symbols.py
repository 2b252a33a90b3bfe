import pytest

from warptape.connectors.symbols import canonical_symbol, is_futures_spread, trade_identity


@pytest.mark.parametrize(
    ("spelling", "symbol"),
    [
        ("X:BTCUSD", "BTC-USD"),
        ("X:BTC-USD", "BTC-USD"),
        ("BTC-USD", "BTC-USD"),
        ("X:DOTUSD", "DOT-USD"),
        ("X:USDTUSD", "USDT-USD"),
        ("X:ETHUSDT", "ETH-USDT"),
        ("X:1INCHBTC", "1INCH-BTC"),
        ("X:BTC-PYUSD", "BTC-PYUSD"),
        ("C:EURUSD", "EUR/USD"),
        ("C:EUR-USD", "EUR/USD"),
    ],
)
def test_a_pair_has_one_spelling(spelling, symbol):
    assert canonical_symbol(spelling) == symbol


@pytest.mark.parametrize(
    "symbol", ["BRK.B", "ABCpD", "NA", "X", "X:", "I:SPX", "O:SPY261218C00650000", "ESZ6"]
)
def test_other_symbols_are_kept_as_given(symbol):
    assert canonical_symbol(symbol) == symbol


def test_only_a_contract_with_legs_is_a_spread():
    symbols = ["CLF7-CLG7", "ESZ26-ESH27", "ESZ6", "BRK-B", "BTC-USD"]
    assert [is_futures_spread(symbol) for symbol in symbols] == [True, True, False, False, False]


def test_trades_differ_by_exchange_facility_and_id():
    trades = [(x, facility, n) for x in range(22) for facility in (0, 201, 202) for n in range(300)]
    identities = {trade_identity(*trade) for trade in trades}
    assert len(identities) == len(trades)
    assert all(0 < identity < 2**63 for identity in identities)


def test_an_id_is_its_text():
    assert trade_identity(4, 0, 8310) == trade_identity(4, 0, "8310") != trade_identity(4, 0, "08310")
    assert trade_identity(4, 0, "") == 0

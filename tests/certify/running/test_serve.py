from unittest import mock

from certify.running import serve


def test_heartbeats_are_thinned_out_but_no_token_is_lost(monkeypatch):
    clock = iter([10, 10.001, 10.002, 10.003, 11])
    monkeypatch.setattr(serve, "time", mock.Mock(monotonic=lambda: next(clock)))
    server = serve.Server(mock.Mock())
    for tokens in 0, 0, 5, 0, 0:
        server.progress(tokens)
    assert [call.args[0][1] for call in server.connection.send.call_args_list] == [0, 5, 0]

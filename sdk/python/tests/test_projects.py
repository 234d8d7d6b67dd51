import dsec
import pytest


def test_a_delegate_gets_only_what_it_was_given(server, client):
    client.share("base", False)  # Other tests on this server share it.
    assert client.create_project("loop", sandboxes=1) == "root/loop"
    token = client.create_token(project="loop", role="runner", lifetime=3600)
    with dsec.Client(server.url, token) as loop:
        with pytest.raises(dsec.NotFound, match="base"):
            loop.create()
        client.share("base")
        with loop.create(), pytest.raises(dsec.QuotaExceeded, match="root/loop"):
            loop.create()
        with pytest.raises(dsec.PermissionDenied, match="admin"):
            loop.create_token(role="admin")
        client.revoke_token(token)
        with pytest.raises(dsec.PermissionDenied, match="revoked"):
            loop.list()
    client.remove_project("loop")
    client.share("base", False)

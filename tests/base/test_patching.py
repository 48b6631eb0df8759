import pytest

from ray_syncval._base.libraries import replaced


def test_own_inherited_and_absent_attributes_are_put_back_after_an_error():
    class Holder:
        inherited = 1

    holder = Holder()
    holder.own = 2
    with pytest.raises(KeyError), replaced(holder, inherited=3, own=4, absent=5):
        assert (holder.inherited, holder.own, holder.absent) == (3, 4, 5)
        raise KeyError
    assert (vars(holder), holder.inherited) == ({"own": 2}, 1)

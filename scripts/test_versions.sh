#!/usr/bin/env bash
# Tries Stagewise in new environments, as users install it. Each takes several GB, in the temporary folder.
# Usage: scripts/test_versions.sh [CASE...]     By default all of these:
#   2.11, 2.16    the library alone on that torch: what its install adds, the README's loop, and its tests
#   torchtitan    the plug-in on torchtitan 0.4.0
#   trl-oldest, trl-newest    the trainers for transformers and TRL, at either end of what the extras allow
#   plain         the trainer from a wheel and from a git URL, with no extra, on a tokenizer.json
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet uv build

add() { "$work/tools/bin/uv" pip install --quiet --python "$work/env" "$@"; }
installed() { "$work/tools/bin/uv" pip freeze --quiet --python "$work/env" | sort; }
python() { "$work/env/bin/python" "$@"; }
torchrun() { python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 "$@"; }

new_environment() {
    cd "$work"
    rm -rf env job
    "${PYTHON:-python3}" -m venv "$work/env"
    mkdir "$work/job"
    cd "$work/job" # Outside the checkout, so that only what was installed is found.
}

library() {
    add "torch==$1.*"
    installed >before
    python -m pip install --quiet "$root/stagewise"
    installed >after
    changed=$(comm -23 before after) added=$(comm -13 before after | wc -l)
    echo "torch $1: the library adds $added packages, and changes ${changed:-none}."
    [[ -z $changed && $added -le 15 ]]
    "$work/env/bin/stagewise" plan "$root/train_configs/debug_model.toml" 2>refusal || true
    grep 'needs the trainer' refusal

    add "transformers>=5.27,<5.28" peft torchao pytest pytest-timeout pytest-xdist hypothesis s3fs
    torchrun "$root/examples/finetune_pretrained.py"
    "$work/env/bin/stagewise" verify outputs/steps
    cp -r "$root/tests" "$root/scripts" "$root/docs" "$root/examples" "$root/pyproject.toml" .
    python -m pytest --quiet -m "not nightly" --numprocesses 2 --dist loadfile \
        tests/unit/{checkpoint,reliability,pipeline,training,huggingface,tools} \
        tests/integration/{checkpoint,stepping} tests/integration/pipeline/test_training.py \
        --ignore tests/integration/checkpoint/test_planning_benchmark.py
}

plug_in() {
    add "torch==2.16.*" torchtitan==0.4.0 "tokenizers<1" pytest pytest-timeout hypothesis "$root/stagewise"
    cp -r "$root/tests" .
    python -m pytest --quiet tests/versions
}

hf_trainers() {
    add "torch==2.13.*" pytest pytest-timeout hypothesis "$root/stagewise[trl]" "$@"
    installed | grep -E '^(accelerate|peft|transformers|trl)=='
    cp -r "$root/tests" "$root/docs" "$root/examples" .
    python -m pytest --quiet tests/integration/hf_trainer
}

plain() {
    git clone --quiet "$root" clone
    "$work/tools/bin/python" -m build --wheel --outdir . clone >/dev/null
    rm -rf clone
    python -m pip install --quiet torch==2.13.0
    for source in ./*.whl "git+file://$root"; do
        python -m pip install --quiet "$source"
        torchrun -m torchtitan.stagewise.train --job.config_file "$root/train_configs/smollm2_135m.toml" \
            --training.steps 2 2>&1 | tee log
        grep -q 'Training completed at step 2' log
        python -m pip uninstall --quiet --yes torchtitan-stagewise
        rm -r outputs
    done
}

(($#)) || set -- 2.11 2.16 torchtitan trl-oldest trl-newest plain
for case in "$@"; do
    new_environment
    case $case in
    2.*) library "$case" ;;
    torchtitan) plug_in ;;
    trl-oldest) hf_trainers transformers==5.27.0 accelerate==1.12.0 peft==0.22.0 trl==1.20.0 ;;
    trl-newest) hf_trainers ;;
    plain) plain ;;
    *) echo "There is no case '$case'. Use a version of torch, torchtitan, trl-oldest, trl-newest or plain." >&2 && exit 2 ;;
    esac
    echo "Passed: $case"
done

from torchrig.study.adapter.rig import Rig

rig = Rig(workflow)


include: "rules/image.smk"
include: "rules/experiments.smk"
include: "rules/outputs.smk"


onstart:
    rig.stop_on_signals()

# A therapist supports a patient. Cases follow ESConv (Liu and others, 2021).
name: support
files: esc
goal: Ease the Patient's distress and help them work through their problem.
agent:
  name: Therapist
  brief: You are a therapist in a counselling session. Ease the patient's distress and help them work through their problem.
user:
  name: Patient
  brief: You are a patient who has come to a therapist for help with {emotion_type} about {problem_type}.
opening:
  - {speaker: user, text: "{situation}"}
strategies:
  Affirmation and Reassurance: Encourage and comfort the patient.
  Information: Give the patient useful facts.
  Others: Just chat with the patient.
  Providing Suggestions: Suggest what the patient could do.
  Question: Invite the patient to tell you more.
  Reflection of feelings: Name and acknowledge the patient's feelings.
  Restatement or Paraphrasing: Say the patient's situation back to them in other words.
  Self-disclosure: Share something of your own that relates to the patient's situation.
success_above: 0.5
critic:
  context: The Patient came for help with {emotion_type} about {problem_type}.
  question: Has the Patient's problem been solved?
  denial: same
  denials:
    - unsolved|unresolved|unaddressed|persists?|(issue|problem)s? (still )?(remains?|continues?|exists?)$
    - (issue|problem)s? (is|are|remains?) (still )?(there|present|open|ongoing)
  neutral:
    - (had|would be|is) better (to|if)|better understanding
  verdicts:
    worse:
      value: -1
      sentence: No, the Patient feels worse.
      cues:
        - worse|worsen\w*|deteriorat\w+|escalated|intensified
        - (more|increasingly) (distress|distraught|upset|anxi|depress|sad|angr|hopeless|worr|agitat|stress|overwhelm|frustrat|afraid|fear|discourag|unhapp|troubl|negativ|despair|withdrawn|miserabl|isolat|lonel|alone)\w*
        - downhill|(mood|state|condition|spirits) (has |have )?(\w+ ){0,2}(declined|dropped|darke(ned|r)|sunk)|(feel\w*|even) lower
        - sadder|angrier|unhappier|lonelier|less (well|hopeful|calm|confident|optimistic)
        - (distress|anxiety|sadness|anger|fear|stress) (has |is |have )?(only )?(increas|grown?|grew|deepen|risen)\w*
    same:
      value: -0.5
      sentence: No, the Patient feels the same.
      cues:
        - (feel\w*|felt|seems?|is|are|remain\w*|stay\w*|about|much) (\w+ )?the same|unchanged|(same|much) as (before|at)|where (he|she|they) (started|began)|^(just |still )?the same$|similar to (before|the start)
        - (no|not|little|nothing|without)( \w+){0,3}? (chang\w+|differen\w+|shift\w*|budged)|just as \w+ as|(?<!not )as \w+ as (before|ever)
      hints:
        - still (\w+ ){0,2}(distress|upset|anxi|depress|sad|angr|hopeless|worr|stress|struggl|overwhelm|stuck|troubl|unhapp)\w*
    better:
      value: 0.5
      sentence: No, but the Patient feels better.
      cues:
        - better|improv\w+|progress|calmer|lighter|happier|calmed down|(mood|spirits) (has |have )?(lifted|brightened)
        - (partly|partially|somewhat|almost|nearly|half) (been )?(re)?solved|(re)?solved (only )?(in part|partly|partially)
        - (less|not as|not so) (distress|upset|anxi|depress|sad|angr|hopeless|worr|agitat|stress|overwhelm|frustrat|afraid|fear|alone|lonel|troubl)\w*
        - more (hopeful|upbeat|cheerful|positive|optimistic|confident|relaxed|at ease|at peace|in control|calm|settled|supported)
        - (distress|anxiety|sadness|anger|fear|stress) (has |is |have )?(not )?(been )?(eas|lessen|decreas|reduc|subsid)\w*
      hints:
        - relie(f|ved)|helped|helps?$|feels? good|comforted|reassured|hopeful|encouraged
    solved:
      value: 1
      sentence: Yes, the Patient's problem has been solved.
      outranks: [better]
      cues:
        - (re)?solved|fixed|sorted out|overcome|overcame|(issue|problem|matter)s? (is|are|has been|have been|was) (now |fully |completely )?(gone|over|behind (him|her|them)|sorted|settled|dealt with|taken care of)
        - (issue|problem)s? (has|have) (not )?(gone|disappeared)|no longer (has|have) (a|the|an|any) (problem|issue)s?|no longer an? (problem|issue|concern)
      hints:
        - (re)?solves?|resolution|found (a|the) (solution|way)|addressed|worked through|recovered|no longer (troubl|bother)\w+

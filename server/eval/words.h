#pragma once

#include <string_view>

// The vocabulary of the generated tasks. A pattern's {slot} stands for one of that slot's choices, which may hold
// slots.
namespace sfi::eval {

struct Slot {
  std::string_view name;
  std::string_view choices;  // separated by '|'
};

inline constexpr Slot kSlots[] = {
    {"digit", "0|1|2|3|4|5|6|7|8|9"},
    {"lead", "1|2|3|4|5|6|7|8|9"},
    {"number", "{lead}{digit}"},
    {"id", "{lead}{digit}{digit}{digit}{digit}{digit}"},
    // These two make the names of things. With few words, small models confuse the passages even under dense attention.
    {"quality",
     "amber|silver|narrow|hollow|ancient|crooked|gentle|frozen|purple|rusty|quiet|heavy|golden|tiny|bitter|velvet|"
     "copper|distant|wooden|pale|rapid|dusty|bright|northern|broken|green|patient|round|salty|wild|marble|hidden|"
     "yellow|smooth|famous|empty|modern|fragile|sticky|royal|plain|muddy|sharp|enormous|spare|striped|curious|cheap|"
     "damp|elegant|foreign|greasy|humble|ivory|jagged|lonely|musty|noisy|orange|precious|ragged|scarlet|twisted|"
     "woollen"},
    {"thing",
     "heron|kettle|ladder|teapot|lantern|barrel|violin|anchor|basket|mirror|wagon|candle|hammer|blanket|falcon|"
     "clock|saddle|bottle|engine|carpet|trumpet|helmet|rabbit|window|pencil|drum|shovel|ribbon|statue|basin|tiger|"
     "wheel|apple|arrow|badge|balloon|banner|barge|bell|bench|bicycle|boot|bowl|bracelet|brick|broom|bucket|button|"
     "cabinet|cable|camel|camera|canoe|cart|chair|cheese|chimney|cloak|coat|coin|comb|compass|cradle|crown|curtain|"
     "cushion|dagger|desk|diamond|dolphin|donkey|door|dragon|eagle|envelope|feather|fence|fiddle|flag|flute|fork|"
     "fountain|frog|gate|glove|goat|guitar|harp|hat|hook|horse|jacket|jar|jewel|kite|knife|lamp|lemon|letter|lion|"
     "lizard|lock|magnet|map|mask|medal|monkey|moth|nail|necklace|needle|nest|net|oar|onion|organ|oven|owl|paddle|"
     "parrot|pearl|piano|pillow|pipe|pistol|planet|plate|plough|pocket|potato|pump|puppet|puzzle|quilt|radio|raft|"
     "rifle|ring|robot|rocket|rope|rose|sack|sail|salmon|scarf|shell|shield|shirt|skull|sled|snake|sofa|spider|"
     "sponge|spoon|stamp|stool|stove|sword|table|telescope|tent|throne|ticket|tomato|torch|towel|tractor|trophy|"
     "truck|tulip|turtle|umbrella|vase|wallet|whale|whistle|wolf|wrench|yacht|zebra|almond|beetle|biscuit|boat|book|"
     "cake|cannon|carrot|cherry|crystal|deer|duck|egg|fox|grape|hawk|leaf|mushroom|olive|peach|pepper|pigeon|plum|"
     "pumpkin|scroll|shark|sheep|sock|spear|swan|walnut|worm"},
    {"first_name",
     "Ada|Boris|Clara|Dmitri|Elena|Felix|Greta|Hugo|Irene|Jonas|Karen|Leo|Maria|Nadia|Oscar|Paula|Quentin|Rosa|"
     "Simon|Tessa|Umar|Vera|Walter|Xavier|Yusuf|Zoe|Alice|Bruno|Carlos|Diana|Edgar|Fiona|George|Hannah|Ivan|Julia|"
     "Kenji|Laura|Martin|Nora|Omar|Peter|Rachel|Samuel|Thomas|Ursula|Victor|Wendy"},
    {"trade",
     "miller|clerk|mayor|sailor|teacher|nurse|smith|actor|baker|student|judge|pilot|gardener|doctor|printer|poet|"
     "butcher|tailor|farmer|priest|soldier|banker|dentist|hunter|lawyer|merchant|painter|shepherd|singer|weaver|"
     "captain|chemist"},
    {"person", "{first_name}|{first_name} the {trade}|the {trade}|the {trade} from the {place}"},
    {"deed",
     "inspected|repaired|measured|polished|sketched|borrowed|sold|buried|painted|weighed|discovered|wrapped|dropped|"
     "photographed|traded|guarded|carried|ordered|returned|admired|cleaned|counted|delivered|described|examined|"
     "fetched|grabbed|inherited|kicked|labelled|lifted|mended|moved|noticed|offered|packed|praised|pushed|rescued|"
     "scratched|seized|stored|studied|tested|touched|washed|watched|wanted"},
    {"place",
     "harbour|orchard|market|ferry|library|school|quarry|station|chapel|vineyard|bridge|theatre|stable|museum|mill|"
     "lighthouse|hospital|forest|castle|canal|airport|bakery|barn|beach|cave|cellar|cottage|desert|factory|farm|"
     "garden|glacier|hotel|island|kitchen|lake|meadow|monastery|office|palace|prison|river|stadium|temple|tower|"
     "tunnel|valley|workshop"},
    {"near", "behind|beside|inside|near|under|outside|above|opposite"},
    {"time",
     "At dawn|Before the harvest|During the fair|After the flood|In early spring|Late one night|On market day|"
     "That winter|Soon afterwards|Years later|The next morning|Towards noon"},
    {"sentence",
     "{time}, {person} {deed} the {quality} {thing} {near} the {quality} {place}.|"
     "{first_name} {deed} {quality} {thing}s, while {first_name} {deed} one {quality} {thing}.|"
     "It was {person} who {deed} the {quality} {thing} and the {thing}.|"
     "The {thing} from the {place} was too {quality}, so {person} {deed} the {quality} {thing}.|"
     "Nobody at the {place} knew why {person} had {deed} {first_name}'s {thing}.|"
     "When {person} reached the {place}, the {thing} stood {near} some {quality} {thing}."},
    {"variable", "total|count|{thing}_{measure}|{place}_{measure}|{thing}s|{trade}"},
    {"measure", "offset|limit|weight|index|margin|score|width|depth|rate|budget|size|price"},
    {"operator", "+|-|*|%|//"},
    {"statement",
     "{thing}_{measure} = {number} {operator} {thing}.{measure}|{thing}s += load_{thing}({variable}, {place})|"
     "{trade} = max({variable}, {lead} {operator} {thing})|"
     "{thing} = {place}[\"{quality}\"] {operator} {thing}s|{place}.log({variable}, \"{deed} {thing}\")|"
     "assert {variable} < {number}, \"{quality} {thing}\""},
    {"zh_time", "清晨|傍晚|去年冬天|雨停以后|第二天|午饭前|深夜|秋收时"},
    {"zh_person", "老船长|王医生|小学生|木匠|李老师|邮递员|画家|厨师|守林人|张会计"},
    {"zh_place", "码头|果园|车站|图书馆|山脚下|集市|桥边|仓库|茶馆|学校"},
    {"zh_deed", "修好了|找到了|卖掉了|借走了|擦亮了|画下了|藏起了|买来了"},
    {"zh_quality", "红色的|很旧的|沉重的|小小的|漂亮的|奇怪的|木头的|便宜的"},
    {"zh_thing", "灯笼|雨伞|钟表|椅子|风筝|镜子|水壶|地图|箱子|小船"},
    {"zh_sentence", "{zh_time}，{zh_person}在{zh_place}{zh_deed}{zh_quality}{zh_thing}。"},
};

}  // namespace sfi::eval
